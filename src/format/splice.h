/* One checkpoint's tree with fewer top-level entries, or some of another's, as a manifest's JSON.
 */
#ifndef WP_FORMAT_SPLICE_H
#define WP_FORMAT_SPLICE_H

#include "format/json.h"

typedef wp_status (*wp_takes_fn)(void *context, const char *entry, bool *takes, wp_error *error);

/* Changes `tree`, and shares parts of `other` with it. Adds the names of the tensors that each then
 * gives, as keys, to the objects in `tensors`. WP_UNSUPPORTED if the two sides cannot be parted. */
wp_status wp_tree_splice(json_t *tree, json_t *other, wp_takes_fn takes, void *context,
                         json_t *const tensors[2], wp_error *error);

/* Leaves the entries that are taken, with their records and the recipes for an export, and marks
 * the tree. Adds the names of their tensors, as keys, to `tensors`. */
wp_status wp_tree_trim(json_t *tree, wp_takes_fn takes, void *context, json_t *tensors,
                       wp_error *error);
void wp_tree_unmark_trimmed(json_t *tree);

/* A tied one counts once for each path. */
size_t wp_tree_count_tensors(const json_t *tree);

#endif
