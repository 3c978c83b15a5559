/* The rules that are proposed for a match that does not fit. */
#include "base/buffer.h"
#include "support/models.h"
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

static void check_in(wp_syntax syntax, const char *source_words, const char *target_words,
                     const char *given, const char *expected) {
    wp_reader *source = model_of(source_words);
    wp_reader *target = model_of(target_words);
    wp_rules *rules = rules_of(given);
    wp_rules *proposed;
    wp_match *match;
    char *text = NULL;
    assert_ok(wp_match_new(source, target, rules, &match, &test_error));
    assert_ok(wp_match_propose(match, &proposed, &test_error));
    if (proposed) {
        assert_ok(wp_rules_format(proposed, syntax, &text, &test_error));
    }
    assert_string_equal(text ? text : "none", expected);
    free(text);
    wp_rules_free(proposed);
    wp_match_free(match);
    wp_rules_free(rules);
    wp_reader_close(target);
    wp_reader_close(source);
}

static void check(const char *source_words, const char *target_words, const char *expected) {
    check_in(WP_SYNTAX_FILE, source_words, target_words, "", expected);
}

static void prefixes_are_dropped_added_and_swapped(void **state) {
    (void)state;
    check("module.a.w:2 module.b.w:2", "b.w:2 a.w:2", "module.* -> *\n");
    check("a.w:2 b.w:2", "net.b.w:2 net.a.w:2", "* -> net.*\n");
    check("enc.a.w:2 enc.b.w:2 head.w:3", "body.b.w:2 body.a.w:2 head.w:3", "enc.* -> body.*\n");
    check("module.w:2", "w:2", "module.* -> *\n");
    check("module.a.w:2 module.head.w:10", "a.w:2 head.w:7", "module.* -> *\n");
}

static void a_narrower_rule_goes_first(void **state) {
    (void)state;
    check("m.a.w:2 m.b.w:2 m.c.w:2 m.fc.w:3x2 m.fc.b:3", "a.w:2 b.w:2 c.w:2 head.w:3x2 head.b:3",
          "m.fc.* -> head.*\nm.* -> *\n");
}

static void a_branch_becomes_the_subtree(void **state) {
    (void)state;
    check("model>fc.w:2 model>fc.b:2 ema>fc.w:2 ema>fc.b:2 opt>fc.w>m:2", "fc.w:2 fc.b:2",
          "subtree model\n");
    check("state_dict>net.fc.w:2 state_dict>net.fc.b:2", "fc.w:2 fc.b:2",
          "subtree state_dict\nnet.* -> *\n");
}

static void shapes_pair_names_that_have_nothing_in_common(void **state) {
    (void)state;
    check("v1:3 v2:5", "a/b:5 c:3", "v1 -> c\nv2 -> a/b\n");
    check("x[0]*:3", "y?:3", "x\\[0]\\* -> y\\?\n");
}

static void nothing_is_proposed_where_nothing_helps(void **state) {
    (void)state;
    check("a:2", "a:2", "none");
    check("a:2 head:10", "a:2 head:7", "none");
    check("x:2", "y:3", "none");
    check("bn.bias:2", "norm.running_var:2", "none");
    check("x:2:int64", "y:2", "none");
}

static void kernels_are_turned_also_when_square(void **state) {
    (void)state;
    check("conv/kernel:3x3x4x8 conv/bias:8 out/kernel:6x6 out/bias:6",
          "conv.weight:8x4x3x3 conv.bias:8 out.weight:6x6 out.bias:6",
          "*/kernel -> *.weight\n*/bias -> *.bias\nconv/kernel permute 3,2,0,1\nout/kernel "
          "transpose\n");
}

static void a_matrix_goes_where_its_bias_goes(void **state) {
    (void)state;
    check("fc.weight:2x8 fc.bias:8 proj.weight:8x2 proj.bias:2",
          "down.weight:2x8 down.bias:2 up.weight:8x2 up.bias:8",
          "fc.* -> up.*\nproj.* -> down.*\n* transpose\n");
}

static void layers_are_paired_in_the_order_of_their_numbers(void **state) {
    (void)state;
    check("dense/bias:4 dense_1/bias:4 dense_2/bias:4", "fc3.bias:4 fc1.bias:4 fc2.bias:4",
          "dense/bias -> fc1.bias\ndense_1/bias -> fc2.bias\ndense_2/bias -> fc3.bias\n");
    check("0.bias:4 2.bias:4 4.bias:4", "l.0.bias:4 l.1.bias:4 l.2.bias:4",
          "0.bias -> l.0.bias\n2.bias -> l.1.bias\n4.bias -> l.2.bias\n");
}

static void a_difference_in_dtype_proposes_the_cast(void **state) {
    (void)state;
    check("a:2:float16 b:2:float16 n::int64", "a:2 b:2 n::int64", "* cast float32\n");
    check("a:2 b:2 n:2", "a:2:bfloat16 b:2:bfloat16 n:2", "a cast bfloat16\nb cast bfloat16\n");
}

static void the_given_rules_are_kept_or_corrected(void **state) {
    (void)state;
    check_in(WP_SYNTAX_FILE, "m.a:2 m.b:3 m.n:1", "a:2 c:3", "skip m.n\nm.* -> *",
             "skip m.n\nm.b -> c\nm.* -> *\n");
    check_in(WP_SYNTAX_FILE, "v2:2", "a/b:2", "v2 -> a/c", "v2 -> a/b\n");
    check("a:2 b:3", "a:3", "skip a\nb -> a\n");
}

static void proposals_can_be_pasted_into_python(void **state) {
    (void)state;
    check_in(WP_SYNTAX_PYTHON, "module.w:2", "w:2", "", "rename={\"module.*\": \"*\"}");
    check_in(
        WP_SYNTAX_PYTHON, "m>k\":2x3:float16", "w:3x2", "",
        "subtree=\"m\", rename={\"k\\\"\": waypost.Rule(\"w\", transpose=True, cast=\"float32\")}");
}

/* Anything quadratic would not finish. */
static void a_hundred_thousand_names_take_few_rules(void **state) {
    (void)state;
    wp_buffer source = {0};
    wp_buffer target = {0};
    for (int i = 0; i < 25000; i++) {
        wp_buffer_printf(&source,
                         "h.%d.attn.q.w:4x4 h.%d.attn.k.w:4x4 h.%d.attn.v.w:4x4 h.%d.ln.gamma:4 ",
                         i, i, i, i);
        int j = 24999 - i;
        wp_buffer_printf(
            &target,
            "b%d.value.weight:4x4 b%d.key.weight:4x4 b%d.query.weight:4x4 b%d.norm.weight:4 ", j, j,
            j, j);
    }
    check(source.data, target.data,
          "h.*.attn.q.w -> b*.query.weight\nh.*.attn.k.w -> b*.key.weight\n"
          "h.*.attn.v.w -> b*.value.weight\nh.*.ln.gamma -> b*.norm.weight\n");
    wp_buffer_free(&source);
    wp_buffer_free(&target);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(prefixes_are_dropped_added_and_swapped),
        cmocka_unit_test(a_narrower_rule_goes_first),
        cmocka_unit_test(a_branch_becomes_the_subtree),
        cmocka_unit_test(shapes_pair_names_that_have_nothing_in_common),
        cmocka_unit_test(nothing_is_proposed_where_nothing_helps),
        cmocka_unit_test(kernels_are_turned_also_when_square),
        cmocka_unit_test(a_matrix_goes_where_its_bias_goes),
        cmocka_unit_test(layers_are_paired_in_the_order_of_their_numbers),
        cmocka_unit_test(a_difference_in_dtype_proposes_the_cast),
        cmocka_unit_test(the_given_rules_are_kept_or_corrected),
        cmocka_unit_test(proposals_can_be_pasted_into_python),
        cmocka_unit_test(a_hundred_thousand_names_take_few_rules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
