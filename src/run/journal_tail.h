/* What a run needs of its journal when it opens. It reads the end, however long the journal is. */
#ifndef WP_RUN_JOURNAL_TAIL_H
#define WP_RUN_JOURNAL_TAIL_H

#include "policy/proof.h"

typedef struct wp_journal_end {
    wp_page_header header; /* as the next page would have it; version 0 if none can be read */
    uint64_t size_bytes;
    size_t name_count; /* in the last page */
} wp_journal_end;

/* A missing journal is an empty one. */
wp_status wp_journal_find_end(const char *path, wp_journal_end *end, wp_error *error);

/* Hands over the steps that followed a checkpoint the first time. The job that saved it is the one
 * to compare with, since two resumes can be wrong in the same way. If that job took no more steps,
 * the first resume that did has to serve. */
wp_status wp_journal_find_repeats(const char *path, const wp_event *checkpoint,
                                  wp_comparison *comparison, wp_error *error);

#endif
