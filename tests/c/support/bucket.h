/* A bucket in memory. It answers in place of the network, so all of the S3 client above the socket
 * runs too. A test that uses this is linked with --wrap=wp_http_send. */
#ifndef WP_TESTS_BUCKET_H
#define WP_TESTS_BUCKET_H

#include <stdbool.h>
#include <stddef.h>

#define BUCKET_URL "s3://runs/a"

typedef enum bucket_fate { BUCKET_SERVES, BUCKET_REFUSES, BUCKET_LOSES_REPLY } bucket_fate;

/* Empties it, and points the AWS_* variables at it. Until the first call, requests are really sent.
 */
void bucket_reset(void);
/* Remembers the objects, and brings back those that were remembered. */
void bucket_save(void);
void bucket_restore(void);

/* Asked, on any thread, about each request since the rule was set. NULL serves them all. */
void bucket_set_rule(bucket_fate (*rule)(long number));

/* How many objects, and how many unfinished uploads, have `part` in their key. */
size_t bucket_count(const char *part);
size_t bucket_count_uploads(const char *part);
/* Flips the last bit of the first such object, as rot would: its ETag and its time stay. */
void bucket_flip_last_bit(const char *part);

#endif
