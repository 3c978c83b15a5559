/* What rules do to names, how rule files are read, and what a match refuses. */
#include "base/buffer.h"
#include "base/checked.h"
#include "support/models.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

/* `expected` lists what is left of the source, as "name" or with `types` as "name:dtype:3x4". */
static void check_result(const char *source_words, const char *rule_file, bool types,
                         const char *expected) {
    wp_reader *source = model_of(source_words);
    wp_rules *rules = rules_of(rule_file);
    wp_match *match;
    assert_ok(wp_match_new(source, NULL, rules, &match, &test_error));
    wp_buffer text = {0};
    for (size_t i = 0; i < wp_match_count(match); i++) {
        const wp_pair *pair = wp_match_pair(match, i);
        if (pair->outcome == WP_LOADED) {
            wp_buffer_printf(&text, "%s%s", text.size ? " " : "", pair->target_name);
            wp_buffer_printf(&text, "%s%s", types ? ":" : "",
                             types ? wp_dtype_name(pair->dtype) : "");
            for (int d = 0; types && d < pair->ndim; d++) {
                wp_buffer_printf(&text, "%c%d", d ? 'x' : ':', (int)pair->shape[d]);
            }
        }
    }
    assert_string_equal(wp_buffer_string(&text), expected);
    wp_buffer_free(&text);
    wp_match_free(match);
    wp_rules_free(rules);
    wp_reader_close(source);
}

static void check_names(const char *source_words, const char *rule_file, const char *expected) {
    check_result(source_words, rule_file, false, expected);
}

static void check_refusal(const char *source_words, const char *target_words, const char *rule_file,
                          const char *words) {
    wp_reader *source = model_of(source_words);
    wp_reader *target = model_of(target_words);
    wp_rules *rules = rules_of(rule_file);
    wp_match *match;
    assert_fails(wp_match_new(source, target, rules, &match, &test_error), WP_MISMATCH, words);
    assert_null(match);
    wp_rules_free(rules);
    wp_reader_close(target);
    wp_reader_close(source);
}

static void patterns_match_whole_names(void **state) {
    (void)state;
    check_names("v2:1 v22:1 xv2:1", "v2 -> a/b", "a/b v22 xv2");
    check_names("module.a.w:1 a.module.w:1", "module.* -> *", "a.w a.module.w");
    check_names("h.10.mlp.w:1", "h.*.* -> *-*", "10-mlp.w");
    check_names("l1:1 lé:1 l12:1", "l? -> m?", "m1 mé l12");
    check_names("h0.w:1 h3.w:1 h4.w:1", "h[0-3].* -> ?/*", "0/w 3/w h4.w");
    check_names("h0:1 h4:1", "h[!0-3] -> last", "h0 last");
    check_names("a+b(c):1", "a+b(*) -> *", "c");
}

static void a_name_takes_its_branch(void **state) {
    (void)state;
    const char *source = "m>a>w:1 m>b:1 m>n::int64 m2>w:1";
    check_names(source, "only m\nskip */a", "m/b m/n");
    check_names(source, "only m2/", "m2/w");
    check_names(source, "only re:[^w]*", "m/b m/n");
    check_names(source, "* -> z.*\nm -> net\nm/a -> x", "x/w net/b net/n z.m2/w");
    check_result(source, "only m\nm cast float16", true, "m/a/w:float16:1 m/b:float16:1 m/n:int64");
    check_names("fc/w:1 fc/w/Adam:1", "fc/w -> v", "v fc/w/Adam");
}

static void special_characters_can_be_literal(void **state) {
    (void)state;
    check_names("w[0]:1 w0:1", "w[0] -> first", "first w0");
    check_names("h[0].w:1 h0.w:1", "h[0].* -> *", "w h0.w");
    check_names("vars[10]:1", "vars[10] -> last", "last");
    check_names("w[10]:1 w1:1", "w\\[10] -> last", "last w1");
    check_names("a*:1 ab:1", "a[*] -> star", "star ab");
    check_names("a*:1 ab:1", "a\\* -> star\\*", "star* ab");
    check_names("only:1 a=b:1", "\"only\" -> \"a \"\"b\"\"\"\n\"a=b\"=c", "a \"b\" c");
}

static void groups_can_be_reordered(void **state) {
    (void)state;
    check_names("a.b:1", "*.* -> \\2.\\1", "b.a");
    check_names("layer12.w:1 xlayer1.w:1", "re:layer(\\d+)\\.(?<rest>.*) -> h.\\1.\\g<rest>",
                "h.12.w xlayer1.w");
    check_names("a:1 ab:1", "re:a(?=b|$)(b)? -> x\\g<1>0", "x0 xb0");
}

static void rules_do_not_see_each_others_results(void **state) {
    (void)state;
    check_names("a:1 b:1", "a -> b\nb -> a", "b a");
    check_names("m.fc.w:1 m.c.w:1 m.x:1", "m.fc.* -> head.*\nm.* -> *\nm.x -> y", "head.w c.w y");
}

static void subtree_then_filters_then_renames(void **state) {
    (void)state;
    const char *source = "model>enc.w:1 model>enc.n:1 model>head.w:1 models>enc.x:1";
    check_names(source, "enc.* -> *\nskip *.n\nonly enc.*\nsubtree model/", "w");
    check_names(source, "subtree model/enc", "w n");
}

static void each_effect_has_its_own_first_match(void **state) {
    (void)state;
    check_result("a.w:2x3 a.b:2 a.k:1x2x3x4 a.n::int64",
                 "a.* -> z.*\n*.k permute 3,2,0,1\n* transpose\n* cast bfloat16", true,
                 "z.w:bfloat16:3x2 z.b:bfloat16:2 z.k:bfloat16:4x3x1x2 z.n:int64");
    check_result("n::int64", "n cast float32", true, "n:float32");
}

static void a_rule_that_does_nothing_is_explained(void **state) {
    (void)state;
    const char *source = "model>fc.weight:2x3 model>fc.bias:2";
    static const char *const cases[][2] = {
        {"subtree model\n\nfc.wieght -> w",
         "rules.txt, line 3: The rule fc.wieght -> w matches nothing"},
        {"subtree model\nfc.wieght -> w", "Did you mean fc.weight?"},
        {"subtree model\nmodel/fc.* -> *", "within the subtree"},
        {"fc.* -> *", "only the end of model/fc.weight"},
        {"only model/fc", "* stands for the rest"},
        {"skip zebra*", "Its names include model/fc.weight, model/fc.bias."},
        {"w -> model/fc.weight", "w is a name of the target"},
        {"model/* -> *\nfc.* -> x.*", "not each other's results"},
        {"model/* -> *\nmodel/fc.* -> x.*", "already taken by the rule model/* -> *"},
        {"skip *.bias\n*.bias -> b", "the filters leave out model/fc.bias"},
        {"*.bias transpose", "does not apply to model/fc.bias, which is float32[2]"},
        {"subtree modle", "It has: model."},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        check_refusal(source, "w:2x3", cases[i][0], cases[i][1]);
    }
}

static void two_names_for_one_target_are_refused(void **state) {
    (void)state;
    check_refusal(
        "a:1 b:1", "c:1", "a -> c\nb -> c",
        "a (rules.txt, line 1: a -> c) and b (rules.txt, line 2: b -> c) would both become c");
    check_refusal("a:1 b:1", "b:1", "a -> b", "b (its own name)");
}

static void check_parse(const void *data, size_t size, const char *expected) {
    wp_rules *rules = rules_of("");
    char *text;
    assert_ok(wp_rules_parse(rules, data, size, "rules.txt", &test_error));
    assert_ok(wp_rules_format(rules, WP_SYNTAX_FILE, &text, &test_error));
    assert_string_equal(text, expected);
    free(text);
    wp_rules_free(rules);
}

static void rule_files_read_the_same_however_they_were_saved(void **state) {
    (void)state;
    const char *plain = "skip x\na.* -> b.* permute 1,0 cast float16\n";
    static const char *const spellings[] = {
        "skip x\r\na.* -> b.* permute 1,0 cast float16\r\n",
        "skip x\ra.* -> b.* permute 1,0 cast float16",
        "\ufeffskip x\n\n \t\na.*->b.* cast float16 permute (1, 0)\n\n",
        "# notes\n  SKIP\t\"x\"  # why \u2192\n\"a.*\" = b.*   permute 1 0 cast float16 \n",
    };
    for (size_t i = 0; i < WP_COUNT(spellings); i++) {
        check_parse(spellings[i], strlen(spellings[i]), plain);
    }
}

static void a_wrong_line_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"a -> b\r\n\r\nc d", "rules.txt, line 3: Did not expect \"d\""},
        {"a -> b tranpose", "Did you mean \"transpose\"?"},
        {"a -> b\u00a0", "line 1: Did not expect the character U+00A0"},
        {"a\u2192b", "U+2192"},
        {"a=>b", "U+003E"},
        {"a -> caf\xe9", "not text in UTF-8"},
        {"a ->", "No name comes after"},
        {"-> a", "No name comes before"},
        {"a", "does nothing"},
        {"\"a -> b", "quote is not closed"},
        {"a cast float33", "is no dtype"},
        {"a permute 0,0", "each axis once"},
        {"a permute", "each axis once"},
        {"a transpose permute 1,0", "keep one"},
        {"a -> *", "has 1 of \"*\""},
        {"a* -> \\2", "no such group"},
        {"re:(a -> b", "missing closing parenthesis"},
        {"re:*a -> b", "is wrong after"},
        {"only", "takes a pattern"},
        {"subtree a\nsubtree b", "line 2: The subtree is already a"},
    };
    for (size_t i = 0; i < WP_COUNT(cases); i++) {
        wp_rules *rules = rules_of("");
        assert_fails(
            wp_rules_parse(rules, cases[i][0], strlen(cases[i][0]), "rules.txt", &test_error),
            WP_INVALID, cases[i][1]);
        wp_rules_free(rules);
    }
    wp_rules *rules = rules_of("");
    assert_fails(wp_rules_parse(rules, "a\0=\0b\0", 6, "wide.txt", &test_error), WP_INVALID,
                 "If it is in UTF-16");
    wp_rules_free(rules);
}

static void the_report_is_a_table(void **state) {
    (void)state;
    wp_reader *source = model_of("v2:2x3 head:5 extra\x1b:1 n:1");
    wp_reader *target = model_of("a/b:3x2 head:7 new:1");
    wp_rules *rules = rules_of("v2 -> a/b transpose\nskip n");
    wp_match *match;
    char *text;
    assert_ok(wp_match_new(source, target, rules, &match, &test_error));
    assert_ok(wp_match_format(match, &text, &test_error));
    assert_string_equal(
        text, "the model: 1 loaded, 1 skipped, 1 unused, 1 missing, 1 mismatched\n"
              "result      checkpoint  target  detail\n"
              "loaded      v2          a/b     float32[2, 3], transposed to float32[3, 2]\n"
              "skipped     n           -       float32[1]\n"
              "unused      extra\\x1b   -       float32[1]\n"
              "missing     -           new     float32[1]\n"
              "mismatched  head        head    float32[5], but the target is float32[7]");
    assert_ok(wp_match_check(match, false, WP_SYNTAX_FILE, &test_error));
    assert_fails(wp_match_check(match, true, WP_SYNTAX_FILE, &test_error), WP_MISMATCH,
                 "1 of the 3 names");
    free(text);
    wp_match_free(match);
    wp_rules_free(rules);
    wp_reader_close(target);
    wp_reader_close(source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patterns_match_whole_names),
        cmocka_unit_test(a_name_takes_its_branch),
        cmocka_unit_test(special_characters_can_be_literal),
        cmocka_unit_test(groups_can_be_reordered),
        cmocka_unit_test(rules_do_not_see_each_others_results),
        cmocka_unit_test(subtree_then_filters_then_renames),
        cmocka_unit_test(each_effect_has_its_own_first_match),
        cmocka_unit_test(a_rule_that_does_nothing_is_explained),
        cmocka_unit_test(two_names_for_one_target_are_refused),
        cmocka_unit_test(rule_files_read_the_same_however_they_were_saved),
        cmocka_unit_test(a_wrong_line_is_named),
        cmocka_unit_test(the_report_is_a_table),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
