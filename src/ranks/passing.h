/* Moving texts and files between ranks that share no folder, by nothing but the group's all_gather.
 * Every call is collective, and all ranks get the same status. */
#ifndef WP_RANKS_PASSING_H
#define WP_RANKS_PASSING_H

#include "ranks/agreement.h"

/* Starts as {0}. */
typedef struct wp_texts {
    wp_buffer *items; /* one for each rank */
    size_t count;
} wp_texts;

/* Agrees on `status`, and then gathers a text of any size from each rank. A rank that has no use
 * for them gives NULL as `out`. Free it whatever the result. */
wp_status wp_ranks_gather_texts(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                                const wp_buffer *mine, wp_texts *out, wp_error *error);
void wp_texts_free(wp_texts *texts);

/* A file that some nodes have and others may want. All ranks list the same ones. */
typedef struct wp_parcel {
    const char *path; /* on this node */
    uint64_t size_bytes;
    bool is_here; /* this rank can send it */
    bool is_wanted;
    bool has_arrived; /* at wp_parcel_path, synced, on the keeper of a node that wanted it */
} wp_parcel;

/* Where a parcel arrives. The keeper is to rename or remove it. */
wp_status wp_parcel_path(wp_path *path, const char *directory, size_t index, wp_error *error);

/* Sends each parcel that a rank wants and another has. Those who have it share the work. */
wp_status wp_ranks_pass(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                        wp_parcel *parcels, size_t count, const char *directory, wp_error *error);

#endif
