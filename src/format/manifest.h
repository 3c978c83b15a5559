/* The manifest, in memory and as text. docs/format.md specifies it. */
#ifndef WP_FORMAT_MANIFEST_H
#define WP_FORMAT_MANIFEST_H

#include "base/checked.h"
#include "format/json.h"
#include "format/tensor.h"

#define WP_MANIFEST_LIMIT_BYTES (2 * WP_GIB)
/* Smaller files are not worth sharing their fate with another checkpoint. */
#define WP_LINK_FROM_BYTES WP_MIB
/* What this release writes. It reads any multiple of 4096 up to the limit. */
#define WP_CHUNK_BYTES WP_MIB
#define WP_CHUNK_LIMIT_BYTES (16 * WP_MIB)

/* A trimmed tree's last entry. No state has it, so a reader that does not know of trimming refuses
 * to resume. One that does takes it out. */
#define WP_TRIMMED_KEY "__cut_down_by_keep_only__"

typedef struct wp_file_size {
    const char *name;
    uint64_t size_bytes;
    bool has_digest; /* only files that are large enough to be linked have one */
    wp_hash digest;  /* by wp_data_file_digest */
    bool supplied;   /* the program has these bytes before it resumes, so they need no spare */
    uint64_t inode;  /* not stored; a catalog of a folder fills it in, with 0 for a missing file */
} wp_file_size;

/* All that a listing needs. It has a line of its own, so it is read without parsing the rest. */
typedef struct wp_summary {
    wp_checkpoint about; /* the path, damage and reasons are not stored */
    wp_hash run;         /* drawn at a run's first save and inherited since; zero outside a run */
    wp_keep keep;        /* the rules in force at the save */
    bool rolled_back;    /* saved by a job that was told to resume from `resume_step` */
    int64_t resume_step;
    uint64_t copy_of; /* the commit whose state and time a rollback gave it, or 0 */
    uint64_t chunk_bytes;
    wp_file_size *files;
    size_t file_count;
    /* When written: changes with the set of linked files that are not supplied, and is 0 for none.
     */
    uint64_t unsupplied_links;
    wp_hash seal;   /* the envelope's hash, when read */
    wp_hash origin; /* the seal that it had while it was whole, by which its copies know it */
} wp_summary;

/* One tensor, or a slice of it, in a data file. */
typedef struct wp_piece {
    const char *name;
    wp_tensor tensor;     /* its dtype, shape and placement */
    const uint8_t *order; /* as in wp_entry */
    uint64_t offset;      /* in the file */
    uint64_t size_bytes;
    wp_hash *hashes;     /* one for each chunk */
    unsigned holds;      /* WP_FINITE, WP_HAS_INFINITY or WP_HAS_NAN */
    bool worsened;       /* not stored: it held better values at the save before */
    bool is_cut;         /* a slice, stored as a shard, of a tensor that its rank holds whole */
    uint64_t first_byte; /* of such a slice, in the whole's C order */
} wp_piece;

typedef struct wp_data_file {
    const char *name;
    int rank;
    uint64_t size_bytes;
    uint64_t header_bytes;
    wp_hash header_hash;
    bool linked;
    bool supplied;    /* as in wp_file_size; when read, true also if the manifest does not say */
    wp_piece *pieces; /* in the file's order, with no gaps */
    size_t piece_count;
} wp_data_file;

typedef struct wp_manifest {
    wp_arena arena;
    wp_summary summary;
    wp_data_file *files; /* of all ranks, by rank */
    size_t file_count;
    json_t *tree;    /* as one rank saved it */
    bool is_partial; /* see wp_manifest_read_for_rank */
} wp_manifest;

/* Each names the file as `label` in its errors. A manifest that fails its checksum, or that
 * contradicts itself, gives WP_CORRUPT. */
wp_status wp_summary_read(const char *text, size_t size, const char *label, wp_arena *arena,
                          wp_summary *out, wp_error *error);
/* `rank` counts modulo the ranks that saved. Free `out` whatever the result. */
wp_status wp_manifest_read(const char *text, size_t size, const char *label, int rank,
                           wp_manifest *out, wp_error *error);
/* The same, but of a manifest with more than `most_files` files it parses only the rank's own part,
 * and those with tensors that this part lacks. The other files then have the rank -1, their names
 * and sizes, and neither a header nor pieces. */
wp_status wp_manifest_read_for_rank(const char *text, size_t size, const char *label, int rank,
                                    size_t most_files, wp_manifest *out, wp_error *error);
void wp_manifest_free(wp_manifest *manifest);

/* Equal for two files exactly when their bytes are. */
wp_status wp_data_file_digest(const wp_data_file *file, uint64_t chunk_bytes, wp_hash *out,
                              wp_error *error);

/* A file as a summary lists it. */
wp_status wp_data_file_describe(const wp_data_file *file, wp_file_size *out, wp_error *error);

/* Sets the checkpoint's `run_id` and `poisoned` from the rest of the summary. */
void wp_summary_derive(wp_summary *summary);

/* Whether `name` is one that Waypost gives to data files. */
bool wp_is_data_file_name(const char *name);

/* One rank's files, as the JSON array that its part holds. */
void wp_files_write(const wp_data_file *files, size_t count, wp_buffer *out);

/* A manifest is put together from its ranks' parts, in rank order. Starts as {0}. */
typedef struct wp_draft {
    wp_buffer parts;
    wp_buffer sizes;
    wp_buffer contents;
    int part_count;
    uint64_t size_bytes;
    uint64_t new_bytes;
    uint64_t unsupplied_links;
} wp_draft;

void wp_draft_add_file(wp_draft *draft, const wp_file_size *file, bool linked);
/* `files` is from wp_files_write, and `patch` from wp_tree_write_patch, or NULL for rank 0. */
void wp_draft_add_part(wp_draft *draft, const char *files, const char *patch);
/* Fills in the summary's sizes and writes the sealed manifest. `tree` is from wp_tree_write. */
wp_status wp_draft_finish(wp_draft *draft, wp_summary *summary, const char *tree, wp_buffer *out,
                          wp_error *error);
void wp_draft_free(wp_draft *draft);

static inline uint64_t wp_chunk_count(uint64_t size_bytes, uint64_t chunk_bytes) {
    return (size_bytes + chunk_bytes - 1) / chunk_bytes;
}

#endif
