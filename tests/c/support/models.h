/* Small models in memory, for the tests of renaming. */
#ifndef WP_TESTS_MODELS_H
#define WP_TESTS_MODELS_H

#include "waypost.h"

/* A reader over tensors that are given as words such as "fc.weight:4x3", "step::int64" or, for one
 * in a nested dict, "model>fc.bias:4". They have names and shapes, but no data. */
wp_reader *model_of(const char *words);
wp_rules *rules_of(const char *rule_file);

#endif
