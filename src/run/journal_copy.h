/* A run's journal in another store. It lies there in segments, so that an upload sends only the
 * end. All but the last are full. */
#ifndef WP_RUN_JOURNAL_COPY_H
#define WP_RUN_JOURNAL_COPY_H

#include "store/store.h"

#define WP_NOTHING_SENT UINT64_MAX

/* `*sent_bytes` is how much of it an earlier call has sent, or WP_NOTHING_SENT. */
wp_status wp_journal_upload(const char *directory, const wp_store_folder *to, uint64_t *sent_bytes,
                            wp_error *error);

/* Replaces the folder's journal with the store's, unless the folder's has seen `commit` already or
 * the store has none. The caller holds the run's lock, and has no journal open. */
wp_status wp_journal_download(const wp_store_folder *from, const char *directory, uint64_t commit,
                              wp_error *error);

#endif
