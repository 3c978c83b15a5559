/* An export in progress, and the recipes that a checkpoint holds for it. docs/format.md lists their
 * members. */
#ifndef WP_TOOLS_RECIPE_H
#define WP_TOOLS_RECIPE_H

#include "os/file.h"
#include "os/parallel.h"
#include "tools/layout.h"

typedef struct wp_exporting {
    wp_path path;
    wp_export_options options;
    wp_reader *reader;
    const wp_node *recipe;
    wp_arena arena;
    char *piece; /* allocated when it is first needed */
    wp_progress progress;
} wp_exporting;

/* Sets the job's recipe, or says why none will do. */
wp_status wp_recipe_choose(wp_exporting *job, wp_error *error);
bool wp_recipe_is_lightnings(const wp_node *recipe);
/* A member that is text, or else "". */
const char *wp_recipe_text(const wp_node *recipe, const char *name);
wp_status wp_recipe_malformed(const wp_exporting *job, wp_error *error);

/* Appends a value of bytes, which is a tensor if it is large. */
wp_status wp_export_read_bytes(wp_exporting *job, const wp_node *node, wp_buffer *out,
                               wp_error *error);
/* Writes all the elements at `offset`. `crc` may be NULL; else it is carried on over them. */
wp_status wp_export_write(wp_exporting *job, const wp_layout *layout, const wp_file *file,
                          uint64_t offset, uint32_t *crc, wp_error *error);

/* Each writes the job's path, whole or not at all. */
wp_status wp_export_folder(wp_exporting *job, wp_error *error);
wp_status wp_export_lightning(wp_exporting *job, wp_error *error);

#endif
