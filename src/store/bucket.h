/* A prefix in S3 as a store. Its objects are named as a run's files are, so other tools can copy
 * them too. */
#ifndef WP_STORE_BUCKET_H
#define WP_STORE_BUCKET_H

#include "store/store.h"

wp_status wp_bucket_open(const char *url, wp_say_fn say, void *context, wp_store_folder *run,
                         wp_error *error);

#endif
