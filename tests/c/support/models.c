#include "support/models.h"

#include "support/test.h"

#include <stdlib.h>
#include <string.h>

static wp_node *tensor_of(char *type) {
    int64_t shape[WP_MAX_DIMS];
    wp_tensor tensor = {.dtype = WP_FLOAT32, .shape = shape, .flags = WP_INDIRECT};
    while (*type && *type != ':') {
        shape[tensor.ndim++] = strtoll(type + (*type == 'x'), &type, 10);
    }
    if (*type) {
        tensor.dtype = wp_dtype_from_name(type + 1);
    }
    wp_node *node;
    assert_ok(wp_node_new_tensor(&tensor, &node, &test_error));
    return node;
}

wp_reader *model_of(const char *words) {
    wp_node *tree = wp_node_new(WP_DICT);
    char *copy = strdup(words);
    char *rest = copy;
    for (char *word; (word = strtok_r(rest, " ", &rest));) {
        wp_node *parent = tree;
        for (char *end; (end = strchr(word, '>')); word = end + 1) {
            *end = '\0';
            wp_node *child = (wp_node *)wp_node_find(parent, word);
            if (!child) {
                child = wp_node_new(WP_DICT);
                assert_ok(wp_node_put(parent, word, child, &test_error));
            }
            parent = child;
        }
        char *type = word + strcspn(word, ":");
        *type++ = '\0';
        assert_ok(wp_node_put(parent, word, tensor_of(type), &test_error));
    }
    free(copy);
    wp_reader *reader;
    assert_ok(wp_reader_wrap(tree, "the model", &reader, &test_error));
    return reader;
}

wp_rules *rules_of(const char *rule_file) {
    wp_rules *rules;
    assert_ok(wp_rules_new(&rules, &test_error));
    assert_ok(wp_rules_parse(rules, rule_file, strlen(rule_file), "rules.txt", &test_error));
    return rules;
}
