/* A run's folder that holds only one node's part of each checkpoint. It has every manifest, and a
 * data file that it lacks is no damage. */
#ifndef WP_STORE_NODE_H
#define WP_STORE_NODE_H

#include "waypost.h"

#define WP_NODE_MARK_NAME ".waypost.node"

/* Marks a run's folder as such, durably. */
wp_status wp_node_mark(const char *directory, wp_error *error);
bool wp_node_is_marked(const char *directory);

/* Whether a checkpoint lies in such a folder, and lacks that data file. */
bool wp_is_on_another_node(const char *checkpoint, const char *name);
/* WP_UNSUPPORTED, for a reader that needs such a file. */
wp_status wp_explain_other_node(const char *checkpoint, const char *name, wp_error *error);

/* For advice: what can upload a folder's checkpoints once its job has ended. */
const char *wp_later_sender(const char *directory);

#endif
