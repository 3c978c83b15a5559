/* Copying runs to and from S3. The rules of waypost.h hold here too. */
#ifndef WAYPOST_MIRROR_H
#define WAYPOST_MIRROR_H

#include "waypost.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Object storage -------------------------------------------------------------------------- */

/* A URL is "s3://bucket/prefix". Credentials, region and endpoint come from the AWS_* variables and
 * profile files. */

/* What became of one checkpoint. Always handled by pointer, so that it can grow. */
typedef struct wp_mirrored {
    const char *name; /* of its folder */
    int64_t step;
    uint64_t size_bytes;
    uint64_t moved_bytes; /* over the network; unchanged files are copied or linked in place */
    bool was_present;
    const char *damage; /* NULL, or why it was left behind */
} wp_mirrored;

typedef struct wp_mirror_options {
    size_t struct_size;
    bool newest;   /* only the newest checkpoint that is free of damage */
    bool has_step; /* only the latest commit of `step` */
    int64_t step;
    const wp_io *io;
    void *context;
    void (*on_checkpoint)(void *context, const wp_mirrored *checkpoint);
    void (*on_message)(void *context, wp_level level, const char *message);
} wp_mirror_options;

/* Both copy the checkpoints that the other side lacks, verified, with their pins and later metrics.
 * The source is a run or one checkpoint in a run. They delete no checkpoint, and give WP_EXISTS if
 * the other side holds another run. They go on past damage, and then give WP_CORRUPT. A pull takes
 * the writer's lock. */
WP_API wp_status wp_mirror_push(const char *directory, const char *url,
                                const wp_mirror_options *options, wp_error *error);
WP_API wp_status wp_mirror_pull(const char *url, const char *directory,
                                const wp_mirror_options *options, wp_error *error);

#ifdef __cplusplus
}
#endif

#endif
