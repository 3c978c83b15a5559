/* Finding out, as a run opens, which ranks see which folder. Both calls are collective. */
#ifndef WP_RANKS_MEETING_H
#define WP_RANKS_MEETING_H

#include "ranks/agreement.h"

/* Agrees on `status`, draws the job's token, and counts the ranks on this machine. */
wp_status wp_ranks_greet(wp_ranks *ranks, wp_status status, wp_error *error);

/* Checks that all ranks see the folder that rank 0 has created. A network file system may remember
 * for a minute that it was not there. `on_delay` is called once if that seems to be so. */
wp_status wp_ranks_meet(wp_ranks *ranks, const char *directory, const wp_io *io,
                        void (*on_delay)(void *context), void *context, wp_error *error);

/* Instead, groups the ranks into nodes, by the folder that each sees. That folder must exist. */
wp_status wp_ranks_find_nodes(wp_ranks *ranks, const char *directory, wp_status status,
                              wp_error *error);

#endif
