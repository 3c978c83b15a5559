/* The input is a rule file. What parses must print and parse again to the same text, and must then
 * match, explain itself and propose without harm. */
#include "support.h"

#include <stdlib.h>
#include <string.h>

static wp_reader *wrap(const char *const names[4], int64_t rows, int64_t columns) {
    static float memory[4][6];
    wp_node *tree = wp_node_new(WP_DICT);
    wp_node *branch = wp_node_new(WP_DICT);
    for (size_t i = 0; i < 4; i++) {
        int64_t shape[] = {rows, columns, 1};
        wp_tensor tensor = {
            .dtype = i ? WP_FLOAT32 : WP_INT32, .ndim = (int)i, .shape = shape, .data = memory[i]};
        wp_node *node = NULL;
        FUZZ_REQUIRE(wp_node_new_tensor(&tensor, &node, NULL) == WP_OK);
        FUZZ_REQUIRE(wp_node_put(i % 2 ? tree : branch, names[i], node, NULL) == WP_OK);
    }
    wp_reader *reader = NULL;
    FUZZ_REQUIRE(wp_node_put(tree, "epoch", wp_node_new_integer(3), NULL) == WP_OK);
    FUZZ_REQUIRE(wp_node_put(tree, "model", branch, NULL) == WP_OK);
    FUZZ_REQUIRE(wp_reader_wrap(tree, "memory", &reader, NULL) == WP_OK);
    return reader;
}

static void check_round_trip(const wp_rules *rules) {
    wp_rules *again = NULL;
    char *first = NULL;
    char *second = NULL;
    FUZZ_REQUIRE(wp_rules_format(rules, WP_SYNTAX_FILE, &first, NULL) == WP_OK);
    FUZZ_REQUIRE(wp_rules_new(&again, NULL) == WP_OK);
    FUZZ_REQUIRE(wp_rules_parse(again, first, strlen(first), "printed", NULL) == WP_OK);
    FUZZ_REQUIRE(wp_rules_format(again, WP_SYNTAX_FILE, &second, NULL) == WP_OK);
    FUZZ_REQUIRE(strcmp(first, second) == 0);
    wp_rules_free(again);
    free(first);
    free(second);
}

static void check_match(const wp_rules *rules) {
    wp_reader *source = wrap((const char *[]){"step", "v2", "h.0.kernel", "a[1]/é"}, 2, 3);
    wp_reader *target = wrap((const char *[]){"count", "a/b", "layers.0.weight", "x"}, 3, 2);
    wp_match *match = NULL;
    wp_error error = {0};
    wp_status status = wp_match_new(source, target, rules, &match, &error);
    if (status == WP_OK) {
        char *table = NULL;
        FUZZ_REQUIRE(wp_match_format(match, &table, NULL) == WP_OK);
        free(table);
        status = wp_match_check(match, true, WP_SYNTAX_PYTHON, &error);
    }
    fuzz_check_error(status, &error);
    wp_match_free(match);
    wp_reader_close(source);
    wp_reader_close(target);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wp_rules *rules = NULL;
    wp_error error = {0};
    FUZZ_REQUIRE(wp_rules_new(&rules, NULL) == WP_OK);
    wp_status status = wp_rules_parse(rules, data, size, "input", &error);
    fuzz_check_error(status, &error);
    if (status == WP_OK) {
        check_round_trip(rules);
        check_match(rules);
    }
    wp_rules_free(rules);
    return 0;
}
