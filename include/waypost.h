/* Waypost: checkpoints that resume a training run bit for bit.
 *
 * A training loop needs four calls:
 *
 *     wp_run_open(directory, &options, &run, &error);
 *     wp_run_add_array(run, "weights", WP_FLOAT32, weights, count, &error);
 *     wp_run_resume(run, &error);
 *     while (wp_run_step(run) < steps) { train(); wp_run_advance(run, &error); }
 *     wp_run_close(run, &error);
 *
 * Rules that hold everywhere:
 *  - A function that can fail returns wp_status and takes wp_error * last, which may be NULL.
 *  - `T **out` is the caller's to free. A returned `const T *` is borrowed from its handle.
 *    Freeing NULL is safe. Strings and shapes that are passed in are copied.
 *  - Option structs start with struct_size, grow only at the end and read zero as the default.
 *    A NULL options pointer means all defaults.
 *  - A handle is used by one thread at a time. Separate handles are independent.
 *  - The library never prints, exits or installs a signal handler unasked.
 *
 * Caveats:
 *  - One process writes a run at a time. A forked child must not use its parent's run.
 *  - Memory that a run saves must not change while wp_run_advance or wp_run_save executes.
 *  - Durability is only as good as the file system's fsync. */
#ifndef WAYPOST_H
#define WAYPOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define WP_API __attribute__((visibility("default")))

#define WP_VERSION "0.1.0"
#define WP_FORMAT_VERSION 1
#define WP_MAX_DIMS 64
#define WP_MAX_DEPTH 200

/* The version of the library that is linked, to compare with WP_VERSION. */
WP_API const char *wp_version(void);

/* ---- Errors ---------------------------------------------------------------------------------- */

typedef enum wp_status {
    WP_OK = 0,
    WP_INVALID,     /* an argument or option is wrong */
    WP_NO_MEMORY,   /* an allocation failed */
    WP_NOT_FOUND,   /* no such path, checkpoint or name */
    WP_EXISTS,      /* something is in the way and was left alone */
    WP_STORAGE,     /* the file system or the network failed; not damage */
    WP_CORRUPT,     /* stored bytes are damaged, missing or malformed */
    WP_MISMATCH,    /* names, shapes or dtypes do not fit the target */
    WP_LOCKED,      /* another process writes this run */
    WP_TOO_NEW,     /* a later release wrote this */
    WP_UNSUPPORTED, /* not a format or feature that Waypost reads, or past a limit */
    WP_TIMEOUT,     /* another rank did not answer */
    WP_CANCELLED,   /* a callback asked to stop */
    WP_STOPPED      /* not a failure: the state is saved, and it is time to exit */
} wp_status;

typedef struct wp_error {
    wp_status status;
    int system_error; /* errno where a system call failed, else 0 */
    char message[4096];
} wp_error;

/* Fills `error` and returns `status`, for use in callbacks. */
WP_API wp_status wp_error_set(wp_error *error, wp_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* ---- Quantities as people type them ---------------------------------------------------------- */

/* Reads "90s", "10 min", "1.5H" or "1h30m". A bare number counts seconds. */
WP_API wp_status wp_duration_parse(const char *text, int64_t *duration_ns, wp_error *error);

/* Reads "500MB", "2 GiB" or a bare number of bytes. */
WP_API wp_status wp_size_parse(const char *text, uint64_t *size_bytes, wp_error *error);

/* Write "1h30m" and "1.49 GB" into `text`, and return it. */
WP_API const char *wp_duration_format(int64_t duration_ns, char text[32]);
WP_API const char *wp_size_format(uint64_t size_bytes, char text[32]);

/* The candidate that `word` is most likely a misspelling of, or NULL. */
WP_API const char *wp_word_suggest(const char *word, const char *const *candidates, size_t count);

/* Text with each NUL and each byte that is not UTF-8 as \xNN. With `for_terminal`, control
 * characters are escaped too. It is the caller's to free(), and NULL if memory ran out. */
WP_API char *wp_text_escape(const char *text, size_t size_bytes, bool for_terminal);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum wp_dtype {
    WP_BOOL = 1,
    WP_UINT8,
    WP_INT8,
    WP_UINT16,
    WP_INT16,
    WP_UINT32,
    WP_INT32,
    WP_UINT64,
    WP_INT64,
    WP_FLOAT16,
    WP_BFLOAT16,
    WP_FLOAT32,
    WP_FLOAT64,
    WP_COMPLEX32,
    WP_COMPLEX64,
    WP_COMPLEX128,
    WP_FLOAT8_E4M3FN,
    WP_FLOAT8_E5M2,
    WP_FLOAT8_E4M3FNUZ,
    WP_FLOAT8_E5M2FNUZ,
    WP_FLOAT8_E8M0FNU,
    WP_FLOAT8_E4M3,
    WP_FLOAT8_E3M4,
    WP_FLOAT8_E4M3B11FNUZ,
    WP_OPAQUE /* bytes of a type that Waypost names but does not decode, such as "q4_0" */
} wp_dtype;

/* Names are NumPy's: "float32", "bfloat16". An unknown name gives 0. */
WP_API const char *wp_dtype_name(wp_dtype dtype);
WP_API wp_dtype wp_dtype_from_name(const char *name);
WP_API size_t wp_dtype_bytes(wp_dtype dtype);

/* Converts `count` packed elements, rounding to nearest even. Floats that leave an integer type's
 * range saturate. Complex to real, and WP_OPAQUE, are refused. */
WP_API wp_status wp_dtype_convert(wp_dtype from, const void *source, wp_dtype to, void *target,
                                  size_t count, wp_error *error);

/* How a tensor relates to its namesakes on other ranks. It has no effect in a single process. */
typedef enum wp_placement {
    WP_AUTO = 0,   /* compared at each save: stored once if equal, else once for each rank */
    WP_REPLICATED, /* equal on every rank; only a sample is compared */
    WP_SHARDED,    /* this rank holds the slice at `start` of a tensor of `full_shape` */
    WP_OWN         /* each rank has its own */
} wp_placement;

enum {
    /* Probably unchanged between saves. A hint for packing files; only the content decides. */
    WP_FROZEN = 1U << 0U,
    /* May be copied after the save call returns, and must not change until wp_run_fence. */
    WP_DEFERRED = 1U << 1U,
    /* `data` is a token for a wp_transfer_fn, not an address. Equal tokens are tied tensors. */
    WP_INDIRECT = 1U << 2U,
    /* Another rank holds the same shard and writes it. */
    WP_SPARE = 1U << 3U
};

/* A view of the caller's memory. */
typedef struct wp_tensor {
    wp_dtype dtype;
    int ndim;
    const int64_t *shape;
    void *data;
    const int64_t *strides_bytes; /* NULL for C order */
    uint32_t flags;
    wp_placement placement;
    const int64_t *full_shape; /* WP_SHARDED only */
    const int64_t *start;      /* WP_SHARDED only */
    const char *opaque_type;   /* WP_OPAQUE only; such a tensor is contiguous */
    uint64_t opaque_bytes;
} wp_tensor;

/* A box of a WP_INDIRECT tensor, and host memory that holds it, or is to hold it, in C order.
 * A WP_OPAQUE tensor counts as one dimension of bytes. */
typedef struct wp_transfer {
    void *token;
    int ndim;
    const int64_t *start;
    const int64_t *shape;
    void *host;
    uint64_t size_bytes;
} wp_transfer;

/* Completes all the copies before it returns. Always called on the thread that called Waypost. */
typedef wp_status (*wp_transfer_fn)(void *context, const wp_transfer *items, size_t count,
                                    wp_error *error);

/* How one long read or write is carried out. Callbacks run on the calling thread. */
typedef struct wp_io {
    size_t struct_size;
    int threads; /* 0: chosen from the CPUs that this process may use */
    void *context;
    wp_transfer_fn transfer;
    /* Called every few megabytes. Returning false ends the work with WP_CANCELLED. */
    bool (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);

    /* The rest is optional, and makes WP_INDIRECT tensors faster. */

    /* Like `transfer`, but may return while the copies are under way. `finish_transfer` follows,
     * even after a failure, and waits for any that are. With both, copies overlap with hashing and
     * I/O, and those of WP_DEFERRED tensors are finished only at the fence. */
    wp_transfer_fn start_transfer;
    wp_status (*finish_transfer)(void *context, wp_error *error);
    /* As in wp_state, for the memory that tensors pass through when they are not staged. */
    void (*pin)(void *context, void *area, size_t size_bytes, bool pinned);
    /* Hashes all of a WP_FROZEN tensor where it lies, and sets `known` if it could. A run takes a
     * tensor with the same digest as at its last save to be unchanged, and does not copy it. */
    wp_status (*fingerprint)(void *context, void *token, uint8_t digest[16], bool *known,
                             wp_error *error);
} wp_io;

/* ---- Trees ----------------------------------------------------------------------------------- */

/* A checkpoint holds one tree. A leaf's name is its path, such as "model/fc1.weight". */
typedef struct wp_node wp_node;

typedef enum wp_kind {
    WP_NONE,
    WP_FLAG,
    WP_INTEGER,
    WP_BIG_INTEGER, /* text in hexadecimal, such as "-0x1f", for what int64_t cannot hold */
    WP_REAL,
    WP_TEXT,
    WP_BYTES,
    WP_TENSOR,
    WP_LIST,
    WP_TUPLE,
    WP_SET,
    WP_DICT
} wp_kind;

/* Constructors return NULL when memory runs out. The functions that take a node over accept that
 * NULL and report it, so calls can be nested. */
WP_API wp_node *wp_node_new(wp_kind kind); /* WP_NONE or an empty container */
WP_API wp_node *wp_node_new_flag(bool value);
WP_API wp_node *wp_node_new_integer(int64_t value);
WP_API wp_node *wp_node_new_real(double value);
WP_API wp_node *wp_node_new_text(const char *text);
/* For WP_TEXT, WP_BYTES and WP_BIG_INTEGER. */
WP_API wp_node *wp_node_new_data(wp_kind kind, const void *data, size_t size_bytes);
/* The node borrows the tensor's memory. */
WP_API wp_status wp_node_new_tensor(const wp_tensor *tensor, wp_node **out, wp_error *error);
WP_API wp_status wp_node_copy(const wp_node *node, wp_node **out, wp_error *error);
WP_API void wp_node_free(wp_node *node);

/* These take over `key`, `value` and `detail`, even when they fail. A key is a tree with no
 * tensors; the caller keeps the keys of a dict distinct. */
WP_API wp_status wp_node_append(wp_node *sequence, wp_node *value, wp_error *error);
WP_API wp_status wp_node_insert(wp_node *dict, wp_node *key, wp_node *value, wp_error *error);
WP_API wp_status wp_node_put(wp_node *dict, const char *key, wp_node *value, wp_error *error);
/* Records the type that a node stands for, such as "namedtuple", with a tree of further facts or
 * NULL. A detail holds no tensors. Waypost stores both and never acts on them. */
WP_API wp_status wp_node_set_tag(wp_node *node, const char *tag, wp_node *detail, wp_error *error);

WP_API wp_kind wp_node_kind(const wp_node *node);
WP_API const char *wp_node_tag(const wp_node *node);
WP_API const wp_node *wp_node_detail(const wp_node *node);
WP_API bool wp_node_flag(const wp_node *node);
WP_API int64_t wp_node_integer(const wp_node *node);
WP_API double wp_node_real(const wp_node *node);
/* The bytes of a text, bytes or big integer node, followed by a NUL. `size_bytes` may be NULL. */
WP_API const char *wp_node_data(const wp_node *node, size_t *size_bytes);
WP_API const wp_tensor *wp_node_tensor(const wp_node *node);
/* For a tensor in a reader's tree, its index for wp_reader_entry. */
WP_API size_t wp_node_entry(const wp_node *node);
WP_API size_t wp_node_count(const wp_node *container);
WP_API const wp_node *wp_node_child(const wp_node *container, size_t index);
WP_API const wp_node *wp_node_key(const wp_node *dict, size_t index);
/* The node at a path such as "optimizer/param_groups/0/lr", or NULL. */
WP_API const wp_node *wp_node_find(const wp_node *root, const char *path);
/* Compares types, tags and bits. Of tensors, it compares the dtype and the whole shape. */
WP_API bool wp_node_equal(const wp_node *a, const wp_node *b);
/* Writes the node's path, or its value as people read it, and returns the full length as snprintf
 * does. */
WP_API size_t wp_node_path(const wp_node *node, char *text, size_t capacity);
WP_API size_t wp_node_format(const wp_node *node, char *text, size_t capacity);

/* ---- Checkpoints and retention --------------------------------------------------------------- */

typedef struct wp_metric {
    const char *name;
    double value;
} wp_metric;

/* Why a checkpoint stays. */
enum {
    WP_KEEP_NO_RULE = 1U << 0U,
    WP_KEEP_NEWEST = 1U << 1U,
    WP_KEEP_LAST = 1U << 2U,
    WP_KEEP_EVERY = 1U << 3U,
    WP_KEEP_EVERY_STEPS = 1U << 4U,
    WP_KEEP_BEST = 1U << 5U,
    WP_KEEP_PINNED = 1U << 6U,
    WP_KEEP_DAMAGED = 1U << 7U,
    WP_KEEP_LAST_FINITE = 1U << 8U,
    WP_KEEP_HEALTHY = 1U << 9U, /* the last from before a poison that the newest one has */
    WP_KEEP_AHEAD = 1U << 10U,  /* abandoned, but the run is not yet back at its step */
    WP_KEEP_ARCHIVED = 1U << 11U,
    WP_KEEP_FOLLOWED = 1U << 12U, /* a follower has it, or has yet to see it */
    WP_KEEP_PART = 1U << 13U      /* it is to be cut down to the entries in `only` */
};

typedef struct wp_commit_range {
    uint64_t first;
    uint64_t last;
} wp_commit_range;

/* A tensor that gained a NaN or an infinity in training, and has not been finite since. */
typedef struct wp_poison {
    const char *tensor;
    bool nan;
    uint64_t healthy_commit; /* the last checkpoint from before that, or 0 for none */
} wp_poison;

/* Always handled by pointer, so that it can grow. */
typedef struct wp_checkpoint {
    const char *path;
    uint64_t commit;        /* orders the checkpoints of a run; 0 outside a run */
    uint64_t parent_commit; /* 0 for none */
    int64_t step;
    int64_t time_ns; /* since 1970 */
    int world_size;
    uint64_t tensor_count;
    uint64_t size_bytes;
    uint64_t new_bytes; /* less the files that are links to an earlier checkpoint's */
    const wp_metric *metrics;
    size_t metric_count;
    bool pinned;
    const char *damage; /* NULL, or what is known to be wrong; only wp_reader_verify reads it all */
    uint32_t keep;      /* WP_KEEP_ bits; 0 when the rules let it go */
    const char *reason; /* `keep` in words, such as "last 5, pinned", or why it may go */
    char run_id[33];    /* digits that all checkpoints of a run share; empty if there are none */
    bool poisoned;      /* one of its `poisons` is a NaN */
    bool abandoned;     /* a rollback left it off the live line; only a listing knows */
    const wp_poison *poisons;
    size_t poison_count;
    /* Those of its scores for best rules that an earlier step had earned, and this one passed
     * again. */
    const wp_metric *repeats;
    size_t repeat_count;
    /* What the rollbacks before its parent left behind. */
    const wp_commit_range *abandons;
    size_t abandon_count;
    bool archived; /* its manifest or notes are in cold storage, so little may be known of it */
    /* In a listing of a node's folder, how many of its data files only other nodes have. */
    size_t files_elsewhere;
    const char *trimmed_to; /* NULL, or the entries that it was cut down to, such as "model, ema" */
} wp_checkpoint;

typedef struct wp_best {
    const char *metric;
    size_t count; /* 0 means 1 */
    bool highest;
} wp_best;

/* Whether a name such as "val_acc" or "eval/bleu" plainly means that higher is better. */
WP_API bool wp_metric_prefers_high(const char *name);

/* A checkpoint stays if any rule keeps it. With no rule, all stay. */
typedef struct wp_keep {
    size_t struct_size;
    size_t last;
    int64_t every_ns;
    int64_t every_steps;
    const wp_best *best;
    size_t best_count;
    /* Patterns of top-level entries. A checkpoint that only `every_ns`, `every_steps` or `best`
     * keeps is cut down to those, unless it is one of the two newest. Nothing resumes from it. */
    const char *const *only;
    size_t only_count;
} wp_keep;

typedef struct wp_listing wp_listing;

/* Lists a run, oldest first, or the one checkpoint that `path` is. Takes no lock. Reasons come
 * from `keep` or, if that is NULL, from the rules that the newest checkpoint was saved under. */
WP_API wp_status wp_listing_open(const char *path, const wp_keep *keep, wp_listing **out,
                                 wp_error *error);
WP_API size_t wp_listing_count(const wp_listing *listing);
WP_API const wp_checkpoint *wp_listing_get(const wp_listing *listing, size_t index);
/* The best undamaged checkpoint by a metric, or NULL if none has a finite value for it. */
WP_API const wp_checkpoint *wp_listing_best(const wp_listing *listing, const wp_best *best);
/* The rules behind the reasons. */
WP_API const wp_keep *wp_listing_keep(const wp_listing *listing);
/* Counts a file that several checkpoints share once. */
WP_API uint64_t wp_listing_disk_bytes(const wp_listing *listing);
WP_API void wp_listing_free(wp_listing *listing);

/* Deletes what `keep` lets go, and lists the run as it was: entries whose `keep` is 0 are the
 * deleted ones. It first reads the survivors in full, so that a damaged one cannot push out a good
 * one. It takes the writer's lock unless `dry_run` is set. */
WP_API wp_status wp_prune(const char *directory, const wp_keep *keep, bool dry_run, const wp_io *io,
                          wp_listing **out, wp_error *error);

/* Both work from any process, on a checkpoint or on the newest one of a run. */
WP_API wp_status wp_checkpoint_pin(const char *path, bool pinned, wp_error *error);
WP_API wp_status wp_checkpoint_annotate(const char *path, const wp_metric *metrics, size_t count,
                                        wp_error *error);

/* ---- Following a run ------------------------------------------------------------------------- */

typedef struct wp_follower wp_follower;

typedef struct wp_follow_options {
    size_t struct_size;
    bool has_backlog; /* otherwise it is 8 */
    size_t backlog;
    const wp_io *io; /* its `progress` can interrupt a wait */
    void *context;
    void (*on_warning)(void *context, const char *message); /* on the caller's thread */
} wp_follow_options;

/* Follows a run, which need not exist yet. Until the follower closes or dies, retention spares the
 * checkpoint that it has and the newest `backlog` that it has yet to see. That needs the right to
 * write in the run's folder. At a URL nothing is spared. */
WP_API wp_status wp_follower_open(const char *directory, const wp_follow_options *options,
                                  wp_follower **out, wp_error *error);
/* Lets go of the last checkpoint, and gives the next of the live line, from the oldest on. `*out`
 * is NULL once `timeout_ns` has passed with none; a negative one never passes. */
WP_API wp_status wp_follower_next(wp_follower *follower, int64_t timeout_ns,
                                  const wp_checkpoint **out, wp_error *error);
/* If the run's writer has closed meanwhile, this and wp_follower_next apply its rules. */
WP_API void wp_follower_close(wp_follower *follower);

/* ---- One-shot save --------------------------------------------------------------------------- */

typedef struct wp_save_options {
    size_t struct_size;
    int64_t step;
    const wp_metric *metrics;
    size_t metric_count;
    const wp_io *io;
} wp_save_options;

/* Writes one checkpoint folder, atomically and durably. It replaces a checkpoint or an empty folder
 * at `path`, and nothing else. A tree with no tensors is refused. */
WP_API wp_status wp_save(const char *path, const wp_node *tree, const wp_save_options *options,
                         wp_error *error);

/* ---- Reading --------------------------------------------------------------------------------- */

typedef struct wp_reader wp_reader;

/* A stored tensor. Always handled by pointer, so that it can grow. */
typedef struct wp_entry {
    const char *name;
    wp_dtype dtype;
    const char *dtype_name; /* also for WP_OPAQUE */
    int ndim;
    const int64_t *shape; /* of the whole tensor, also if it was saved in shards */
    /* NULL, or the dimensions from slowest to fastest as they lay in memory: 0, 2, 3, 1 for
     * channels-last. Stored bytes are in C order regardless. */
    const uint8_t *order;
    uint64_t size_bytes;
    size_t stored_as; /* the first entry that this one is tied to, or its own index */
    wp_placement placement;
    const wp_node *node;
} wp_entry;

typedef struct wp_reader_options {
    size_t struct_size;
    bool has_step; /* in a run: the latest commit of `step`, not the newest checkpoint */
    int64_t step;
    int rank;        /* whose own values to show, modulo the ranks that saved */
    const wp_io *io; /* its `progress` can interrupt the opening of a URL */
} wp_reader_options;

/* Opens a run (its newest checkpoint), a checkpoint or another tool's file. Reads no tensor yet.
 * A run or a checkpoint may be at a URL, from which reads then fetch only the ranges they need. */
WP_API wp_status wp_reader_open(const char *path, const wp_reader_options *options, wp_reader **out,
                                wp_error *error);
/* A reader over tensors in memory, which must outlive it. It takes over `tree`, even when it fails.
 * WP_INDIRECT tensors are listed, but cannot be read. `label` stands for the path in messages. */
WP_API wp_status wp_reader_wrap(wp_node *tree, const char *label, wp_reader **out, wp_error *error);
WP_API void wp_reader_close(wp_reader *reader);

/* Tells what `path` holds from its first bytes, and which file, TensorFlow prefix or folder it
 * means. Only the Python package reads "hdf5" (Keras), "orbax" and "flax", and nothing
 * "deepspeed". */
WP_API wp_status wp_format_find(const char *path, const char **format, char *file,
                                size_t file_bytes, wp_error *error);

WP_API const char *wp_reader_path(const wp_reader *reader);
WP_API const char *wp_reader_format(const wp_reader *reader); /* "waypost", "torch", ... */
/* What a reader's format can do, as flags. */
enum {
    WP_HOLDS_VALUES = 1,      /* a tree, with values beside the tensors */
    WP_HAS_CHECKSUMS = 2,     /* a changed byte is found */
    WP_MAY_HAVE_CHECKSUMS = 4 /* that depends on how the file was written */
};
WP_API unsigned wp_reader_abilities(const wp_reader *reader);
WP_API const wp_checkpoint *wp_reader_checkpoint(const wp_reader *reader); /* NULL if foreign */
WP_API const wp_node *wp_reader_tree(const wp_reader *reader);
WP_API size_t wp_reader_count(const wp_reader *reader);
WP_API const wp_entry *wp_reader_entry(const wp_reader *reader, size_t index);
WP_API wp_status wp_reader_find(const wp_reader *reader, const char *name, size_t *index,
                                wp_error *error);

/* One tensor to fill. The target has the entry's dtype, and any strides. With `start` NULL it has
 * the entry's shape too; otherwise it is the slice of its own shape that begins there. */
typedef struct wp_read {
    size_t entry;
    const int64_t *start;
    wp_tensor target;
} wp_read;

/* Checks every request before it writes to any target, then reads on threads and verifies in the
 * same pass. After WP_CORRUPT or WP_STORAGE, the targets are partly overwritten. */
WP_API wp_status wp_reader_read(wp_reader *reader, const wp_read *reads, size_t count,
                                const wp_io *io, wp_error *error);
/* Reads whole elements from a tensor's little-endian bytes in C order, verified. */
WP_API wp_status wp_reader_read_bytes(wp_reader *reader, size_t entry, uint64_t offset_bytes,
                                      void *target, size_t size_bytes, wp_error *error);
/* Says that these entries are about to be read whole, in this order, by many small reads. A reader
 * of a URL then fetches up to 64 MiB ahead, in few requests. It replaces what was said before. */
WP_API wp_status wp_reader_expect(wp_reader *reader, const size_t *entries, size_t count,
                                  wp_error *error);
/* Checks every byte: of a checkpoint, all ranks' files and the notes. */
WP_API wp_status wp_reader_verify(wp_reader *reader, const wp_io *io, wp_error *error);

/* ---- Runs ------------------------------------------------------------------------------------ */

typedef struct wp_run wp_run;

typedef enum wp_level {
    WP_INFO,
    WP_WARNING,
    WP_DAMAGE,
    WP_DIVERGENCE, /* a resumed job does not repeat its steps */
    WP_NOTICE      /* nothing is wrong, but it is worth a line: a resume, or a stop */
} wp_level;

typedef enum wp_resume {
    WP_RESUME_NEWEST = 0, /* the newest good checkpoint, or a fresh start in an empty run */
    WP_RESUME_STEP,       /* exactly `resume_step`; once that rollback is saved, the newest */
    WP_RESUME_NEVER       /* a fresh start; WP_EXISTS if the run holds checkpoints */
} wp_resume;

/* The collectives that ranks need. They are called only on the thread that calls Waypost. */
typedef struct wp_group {
    size_t struct_size;
    int rank;
    int world_size;
    void *context;
    /* Gathers `size_bytes` from every rank into `all`, in rank order. */
    wp_status (*all_gather)(void *context, const void *mine, void *all, size_t size_bytes,
                            wp_error *error);
    /* Starts a maximum over all ranks' votes without waiting; then waits for its result. One vote
     * is open at a time. Needed only to save by time, overhead, request or signal. */
    wp_status (*vote_start)(void *context, int32_t vote, wp_error *error);
    wp_status (*vote_finish)(void *context, int32_t *highest, wp_error *error);
    int64_t timeout_ns; /* how long a commit waits for a silent rank; 0 means ten minutes */
} wp_group;

/* For state that is not a fixed set of arrays: bindings build the tree anew at each save. */
typedef struct wp_state {
    size_t struct_size;
    void *context;
    /* The run frees the tree. Its tensors stay valid until `release`. It is also called at the
     * resume and after the first step, to size the staging area. */
    wp_status (*capture)(void *context, wp_node **tree, wp_error *error);
    /* Returning WP_CORRUPT makes a resume try the checkpoint before. wp_run_restored is NULL here
     * exactly when the reader is of `start_from`. */
    wp_status (*restore)(void *context, wp_reader *reader, wp_error *error);
    /* Optional. Follows each capture, once its tensors are copied: for WP_DEFERRED ones, at the
     * fence. An error says that they changed meanwhile, and fails the save. */
    wp_status (*release)(void *context, wp_error *error);
    /* Optional. Told of the staging area before the first WP_INDIRECT tensor is copied to it, and
     * again before it is unmapped, so that a device's driver can pin it. */
    void (*pin)(void *context, void *area, size_t size_bytes, bool pinned);
    /* Optional. Takes the place of `restore` for a `start_from` that the library refuses with
     * WP_UNSUPPORTED, and gives the step to count on from. */
    wp_status (*restore_other)(void *context, const char *path, int64_t *step, wp_error *error);
} wp_state;

typedef struct wp_run_options {
    size_t struct_size;

    wp_resume resume;
    int64_t resume_step;
    /* While the run holds no checkpoint, restore from this path, and count on from its step. */
    const char *start_from;

    /* When to save; they combine. With none set, every ten minutes. */
    int64_t every_steps;
    int64_t every_ns;
    double max_overhead; /* 0.01: as often as 1% of training time allows */
    /* On SIGTERM or SIGUSR1, the next wp_run_advance saves and returns WP_STOPPED. An earlier
     * handler runs once every open run has saved, or with a mirror at the close. */
    bool handle_signals;

    const wp_keep *keep;
    /* A URL or a folder: uploads each commit, and resumes from there when it is ahead. */
    const char *mirror;

    bool blocking;                /* write before returning, with no staging area */
    bool never_link;              /* give every checkpoint its own copy of unchanged files */
    uint64_t staging_limit_bytes; /* what does not fit is written before returning; 0: no limit */
    const wp_io *io;
    const wp_state *state;
    const wp_group *group;

    void *context; /* for the callbacks below */
    /* On the caller's thread, just before the state is read. It may call wp_run_metric. */
    wp_status (*before_save)(void *context, wp_run *run, wp_error *error);
    /* Once for each commit, before anything is pruned, and the next save waits for it. It runs on
     * the writer's thread, or on the caller's when a single process saves in a blocking run, at the
     * close or on a signal. It must not call into the run. Among ranks, only rank 0 runs it. */
    wp_status (*on_commit)(void *context, const wp_checkpoint *checkpoint, wp_error *error);
    /* On the caller's thread: resumes, commits, deletions, warnings and damage. */
    void (*on_message)(void *context, wp_level level, const char *message);
    /* Replaces the system's clocks, for simulations: nanoseconds since 1970. */
    int64_t (*clock_ns)(void *context);

    /* With `handle_signals`: these in place of SIGTERM and SIGUSR1. */
    const int *signals;
    size_t signal_count;

    /* Save and return WP_STOPPED in time to be gone so long after wp_run_open. */
    int64_t stop_after_ns;
    bool no_journal;
    /* Optional. Whether a metric or a fingerprint need not repeat after a resume. */
    bool (*is_inexact)(void *context, const char *name);
    /* The relative difference that the proof takes for rounding at first; 0 means WP_ROUNDING. */
    double rounding;

    /* The mirror takes only every so many commits, or one after so long. With both, either will do.
     * It always takes the last, and the pinned and best ones with its next upload. */
    int64_t mirror_every_commits;
    int64_t mirror_every_ns;
    /* The ranks need not see the same folder: each node writes its part to its own disk. A save
     * then commits only in later calls into the run, so wp_run_abandon may drop the one under way.
     */
    bool unshared;
} wp_run_options;

/* Creates the folder if need be, takes its lock and sweeps what a killed writer left. With a group,
 * this and wp_run_resume, advance, save, wait, restore and close are collective. */
WP_API wp_status wp_run_open(const char *directory, const wp_run_options *options, wp_run **out,
                             wp_error *error);

/* Register state between wp_run_open and wp_run_resume. The memory must outlive the run. */
WP_API wp_status wp_run_add_tensor(wp_run *run, const char *name, const wp_tensor *tensor,
                                   wp_error *error);
/* A tensor of one dimension. */
WP_API wp_status wp_run_add_array(wp_run *run, const char *name, wp_dtype dtype, void *data,
                                  size_t count, wp_error *error);
/* Values live in the manifest. Among ranks, each keeps its own. */
WP_API wp_status wp_run_add_integer(wp_run *run, const char *name, int64_t *value, wp_error *error);
WP_API wp_status wp_run_add_real(wp_run *run, const char *name, double *value, wp_error *error);
WP_API wp_status wp_run_add_bytes(wp_run *run, const char *name, void *data, size_t size_bytes,
                                  wp_error *error);

/* Restores as the options say, falling back past damage. If checkpoints exist and none is usable,
 * it fails. Call it once, before the first step. */
WP_API wp_status wp_run_resume(wp_run *run, wp_error *error);

/* Sets a metric of the step in progress or, before wp_run_save, of the step just ended. One that a
 * best rule names, and that was absent or unchanged at the step before, is an evaluation's score:
 * wp_run_advance saves it if the rule would keep it. */
WP_API wp_status wp_run_metric(wp_run *run, const char *name, double value, wp_error *error);

/* Counts one step, and saves if one is due. Also returns the error of an earlier background save,
 * once. After any failure earlier checkpoints are intact, and the run can go on. */
WP_API wp_status wp_run_advance(wp_run *run, wp_error *error);

/* Saves now. Returns when the state is copied, or in a blocking run when it is durable. */
WP_API wp_status wp_run_save(wp_run *run, wp_error *error);

/* Waits until the WP_DEFERRED tensors of the save in progress are copied, and lets it commit. */
WP_API wp_status wp_run_fence(wp_run *run, wp_error *error);

/* Waits until the save in progress is durable. Returns its error, if it had one. */
WP_API wp_status wp_run_wait(wp_run *run, wp_error *error);

/* For a run that sees no wp_run_advance before the process exits on another run's WP_STOPPED: saves
 * the state as it stands and waits, unless its step has a checkpoint already. */
WP_API wp_status wp_run_stop(wp_run *run, wp_error *error);

/* Rolls back to `*step`, or to the newest good checkpoint if that is NULL. It verifies a checkpoint
 * before it overwrites the live state. The next save makes the rollback last. */
WP_API wp_status wp_run_restore(wp_run *run, const int64_t *step, wp_error *error);

/* Collective. Waits for the save under way. In an `unshared` run it then copies the checkpoint that
 * rank 0 names, if that is not NULL, whole to every node, where any reader can open it. */
WP_API wp_status wp_run_gather(wp_run *run, const char *path, wp_error *error);

typedef struct wp_rollback {
    size_t struct_size;
    bool has_step; /* otherwise to the newest good checkpoint */
    int64_t step;
    bool before; /* with `has_step`: to the newest of the live line whose step is below that */
    /* Patterns of the top-level entries that stay as they are. A wp_state has to leave them alone
     * by itself. */
    const char *const *keep;
    size_t keep_count;
} wp_rollback;

/* As wp_run_restore. */
WP_API wp_status wp_run_roll_back(wp_run *run, const wp_rollback *rollback, wp_error *error);

/* Asks for a save at the next wp_run_advance. Safe from any thread and from a signal handler. */
WP_API void wp_run_request_save(wp_run *run);

WP_API int64_t wp_run_step(const wp_run *run);
/* The step of the last save that was started since the run was opened, or -1. */
WP_API int64_t wp_run_saved_step(const wp_run *run);
/* The checkpoint last resumed or restored from, or NULL. */
WP_API const wp_checkpoint *wp_run_restored(const wp_run *run);

/* Saves if steps were taken since the run was opened and the state differs from the last save, as
 * it does after a rollback. Then it waits, and frees the run whatever it returns. A signal that no
 * wp_run_advance has answered gives WP_STOPPED. */
WP_API wp_status wp_run_close(wp_run *run, wp_error *error);

/* Frees the run after the save in progress, with no new one: for state that may be in mid-step. */
WP_API wp_status wp_run_abandon(wp_run *run, wp_error *error);

/* The signal that asked this process to stop, or 0. `waypost stop` counts as SIGTERM, and a time
 * limit as SIGXCPU. */
WP_API int wp_signal_received(void);
/* What to exit with after WP_STOPPED: 75 at a time limit, and otherwise 128 plus that signal. */
WP_API int wp_exit_status(void);

/* For data workers: ignore SIGTERM, SIGUSR1, SIGUSR2 and the signals that the parent's runs handled
 * before the fork, so that a signal to the whole process group does not end them before the parent
 * has saved. SIGTERM from the parent still does. */
WP_API void wp_signal_shield(void);
/* The same for a worker whose parent is a fork server: it obeys the process `owner`. */
WP_API void wp_signal_shield_for(int owner);

/* ---- The journal and the proof --------------------------------------------------------------- */

/* A run records each step's metrics in its folder, with a fingerprint: numbers that a right resume
 * gives again bit for bit. Registered values with names such as "data", "rng" and "lr" go into that
 * by themselves. Among ranks, only rank 0 records. */

/* For the journal alone, beside what wp_run_metric set. */
typedef struct wp_step_record {
    size_t struct_size;
    const wp_metric *metrics;
    size_t metric_count;
    const wp_metric *fingerprint;
    size_t fingerprint_count;
    bool more_later; /* wp_run_record_late will follow for this step */
} wp_step_record;

/* As wp_run_advance. */
WP_API wp_status wp_run_advance_with(wp_run *run, const wp_step_record *record, wp_error *error);
/* Whether the step in progress should have one. Very short steps do not all need it. */
WP_API bool wp_run_wants_fingerprint(wp_run *run);
/* Says that the job was changed on purpose, so that its resume proves nothing. */
WP_API void wp_run_note_change(wp_run *run, const char *what);
/* Text that stays the same across restarts. It is empty before wp_run_resume. */
WP_API const char *wp_run_id(const wp_run *run);

typedef enum wp_verdict { WP_UNPROVEN, WP_EXACT, WP_CLOSE, WP_DIVERGED } wp_verdict;

/* One step of reordered float32 sums moves a result by less; other data or dropout, by more. */
#define WP_ROUNDING 1e-5

/* How the steps that a resumed job has repeated compare with the first time. */
typedef struct wp_proof {
    wp_verdict verdict;
    int64_t steps; /* compared */
    int64_t step;  /* the first that diverged, or 0 */
    char cause[1280];
} wp_proof;

WP_API const char *wp_verdict_name(wp_verdict verdict);

/* Any thread may call these three, until the close begins. */

/* Adds metrics to a step that has ended, such as those that had to come from a device. */
WP_API void wp_run_record_late(wp_run *run, int64_t step, const wp_metric *metrics, size_t count);
/* Makes all that was recorded visible to readers, which otherwise takes a moment. */
WP_API void wp_run_flush_journal(wp_run *run);
/* False for a run that did not resume. */
WP_API bool wp_run_proof(wp_run *run, wp_proof *proof);

typedef struct wp_history wp_history;

/* Always handled by pointer, so that it can grow. */
typedef struct wp_history_step {
    int64_t step;
    int64_t time_ns;
    const wp_metric *metrics;
    size_t metric_count;
} wp_history_step;

typedef enum wp_event_kind {
    WP_EVENT_START = 1,
    WP_EVENT_RESUME,
    WP_EVENT_ROLLBACK,
    WP_EVENT_CHANGE,
    WP_EVENT_SAVE,
    WP_EVENT_STOP, /* on a signal, on request or at a time limit */
    WP_EVENT_END
} wp_event_kind;

/* Always handled by pointer, so that it can grow. */
typedef struct wp_event {
    wp_event_kind kind;
    int64_t step;
    int64_t time_ns;
    const char *text;
    int64_t last_step; /* the last that was recorded before it */
    uint64_t commit;   /* restored or saved; 0 for a save that was not seen to end */
    int64_t checkpoint_time_ns;
    int64_t pause_ns;
    int64_t duration_ns;
    wp_verdict verdict; /* of a resume */
    int64_t compared_steps;
} wp_event;

/* Reads a run's journal: the steps of the live line, and every event. Takes no lock. */
WP_API wp_status wp_history_open(const char *directory, wp_history **out, wp_error *error);
WP_API size_t wp_history_count(const wp_history *history);
/* Each gives NULL past the last. */
WP_API const wp_history_step *wp_history_get(const wp_history *history, size_t index);
WP_API const wp_event *wp_history_event(const wp_history *history, size_t index);
/* Torn or damaged, and passed over. */
WP_API uint64_t wp_history_unreadable_bytes(const wp_history *history);
WP_API void wp_history_free(wp_history *history);

/* What a name in the state, or a metric's name, suggests. */
typedef enum wp_clue {
    WP_CLUE_NONE,
    WP_CLUE_RATE,
    WP_CLUE_POSITION,
    WP_CLUE_GENERATOR,
    WP_CLUE_MEASUREMENT /* a time, a speed or a use of memory, which never repeats */
} wp_clue;

WP_API wp_clue wp_clue_of(const char *name);
/* Words for a branch of WP_GENERATORS_KEY, or NULL. */
WP_API const char *wp_generator_title(const char *name);

/* What differs after a resume: a name, or NULL, for each clue. */
typedef struct wp_evidence {
    const char *position;
    const char *rate;
    const char *generator;
    bool has_position; /* the state holds one, whether or not it differs */
} wp_evidence;

typedef struct wp_cause {
    const char *name;
    char advice[640];
} wp_cause;

WP_API void wp_cause_find(const wp_evidence *evidence, wp_cause *cause);

/* ---- Steering a run from outside ------------------------------------------------------------- */

/* Gives `path`, or the run in it if it is a trainer's output folder. The text is the caller's to
 * free(), and NULL if memory ran out. */
WP_API char *wp_run_locate(const char *path);

typedef enum wp_holder_state {
    WP_HOLDER_NONE,
    WP_HOLDER_KILLED,
    WP_HOLDER_UNSURE, /* it never closed the run, and its machine's locks may not reach here */
    WP_HOLDER_LIVE
} wp_holder_state;

typedef struct wp_holder {
    wp_holder_state state;
    char name[384]; /* "process 12 on node3" */
} wp_holder;

/* Who has the run open. It needs no right to write. */
WP_API wp_status wp_holder_find(const char *directory, wp_holder *out, wp_error *error);

typedef struct wp_ask_options {
    size_t struct_size;
    bool stop;
    int64_t timeout_ns; /* 0: as long as the job lives */
    const wp_io *io;
} wp_ask_options;

typedef struct wp_answer {
    int64_t step;  /* -1 if the job had nothing to save */
    char name[64]; /* of the checkpoint's folder */
} wp_answer;

/* Asks the live job to save, or to save and stop, and waits for the commit. WP_NOT_FOUND if there
 * is no such job. */
WP_API wp_status wp_ask(const char *directory, const wp_ask_options *options, wp_answer *out,
                        wp_error *error);

/* Commits a verified copy of an earlier checkpoint as the newest of a run that no job has open.
 * Kept entries come from the one that was newest. */
WP_API wp_status wp_roll_back(const char *directory, const wp_rollback *rollback, const wp_io *io,
                              wp_answer *out, wp_error *error);

/* ---- Rules ----------------------------------------------------------------------------------- */

/* A pattern matches a whole name. It is a name, a wildcard with *, ? and [a-z], or "re:" and then a
 * PCRE2 regular expression. A backslash makes a wildcard character literal. A filter that is no
 * regular expression also takes what lies in a branch that it matches, and so does a rule for a
 * plain name that is no tensor's: "model" takes "model/fc1.weight".
 *
 * Rules see a name within the subtree, after the filters, and never see each other's results. A
 * tensor's new name, axes and dtype each come from the first rule that matches and sets them, where
 * plain names go before patterns, the longest first. */
typedef struct wp_rules wp_rules;

typedef struct wp_rule {
    size_t struct_size;
    const char *from;
    /* NULL keeps the name. * and ? repeat what they matched, in order; \1 and \g<name> are groups.
     */
    const char *to;
    bool transpose; /* swap the last two dimensions */
    /* Dimension i of the result is dimension axes[i]. A pattern passes over other ranks. */
    const uint8_t *axes;
    int axis_count;
    /* Cast to `dtype`, or if that is 0 to the target's. A pattern with a dtype passes over tensors
     * of another kind, so that "*" to bfloat16 leaves integers alone. */
    bool cast;
    wp_dtype dtype;
} wp_rule;

typedef enum wp_filter {
    WP_SUBTREE, /* a path, not a pattern; a later one replaces it */
    WP_ONLY,
    WP_SKIP
} wp_filter;

/* How rules are written out: as a rule file, or as the arguments of Python's load_into. */
typedef enum wp_syntax { WP_SYNTAX_FILE, WP_SYNTAX_PYTHON } wp_syntax;

WP_API wp_status wp_rules_new(wp_rules **out, wp_error *error);
WP_API void wp_rules_free(wp_rules *rules);
WP_API wp_status wp_rules_add(wp_rules *rules, const wp_rule *rule, wp_error *error);
WP_API wp_status wp_rules_filter(wp_rules *rules, wp_filter filter, const char *pattern,
                                 wp_error *error);
/* Adds the rules of a rule file. After a failure, those of the earlier lines have been added. */
WP_API wp_status wp_rules_load(wp_rules *rules, const char *path, wp_error *error);
/* The same from memory. `label` stands for the path in messages. */
WP_API wp_status wp_rules_parse(wp_rules *rules, const void *text, size_t size_bytes,
                                const char *label, wp_error *error);
/* The rules, and the patterns of one filter, in the order added. NULL past the last. */
WP_API const wp_rule *wp_rules_rule(const wp_rules *rules, size_t index);
WP_API const char *wp_rules_pattern(const wp_rules *rules, wp_filter filter, size_t index);
/* Whether a name passes WP_ONLY and WP_SKIP. */
WP_API wp_status wp_rules_select(const wp_rules *rules, const char *name, bool *selected,
                                 wp_error *error);
/* For a caller that moves whole branches itself. A match with no target then has a pair for every
 * branch, value and tensor, under its path and under each ending of it that starts with a key. */
WP_API void wp_rules_match_endings(wp_rules *rules);
/* The text is the caller's to free(). */
WP_API wp_status wp_rules_format(const wp_rules *rules, wp_syntax syntax, char **out,
                                 wp_error *error);

/* ---- Matching -------------------------------------------------------------------------------- */

/* What a load would put where, worked out before any tensor changes. */
typedef struct wp_match wp_match;

/* A node of the target with this tag takes whatever has its name: a value, a tensor or a branch.
 * The caller fills it. The target's other values are ignored. */
#define WP_SLOT_TAG "slot"

/* The branches that Python adds to a run's state: the global generators, and what training changed
 * outside the objects' own state. */
#define WP_GENERATORS_KEY "__rng__"
#define WP_ATTRIBUTES_KEY "__attributes__"

typedef enum wp_outcome {
    WP_LOADED,    /* with no source if the target is tied to one that loads */
    WP_SKIPPED,   /* a tensor that the filters took out */
    WP_UNUSED,    /* a tensor with no place in the target */
    WP_MISSING,   /* a name of the target that nothing fills */
    WP_MISMATCHED /* the names meet, but the shapes or dtypes differ */
} wp_outcome;

/* Always handled by pointer, so that it can grow. */
typedef struct wp_pair {
    wp_outcome outcome;
    const char *source_name; /* within the subtree; NULL with no source */
    const char *target_name; /* what the rules made of it; NULL if skipped */
    const wp_node *source;
    const wp_node *target;
    /* A source tensor as the rules leave it; `dtype` is 0 for anything else. */
    wp_dtype dtype;
    int ndim;
    const int64_t *shape;
    const uint8_t *axes; /* NULL if they keep their order */
    bool cast;           /* a rule allows another dtype */
    /* NULL, or the pair that fills the memory which this target shares. */
    const struct wp_pair *tied_to;
} wp_pair;

/* The match borrows the readers and the rules, which may be NULL. Live tensors become a target
 * through wp_reader_wrap; with no target, every name loads, even two that meet. A run's global
 * generators and attributes are left out. A rule or filter that matches nothing, or two names for
 * one target, give WP_MISMATCH. */
WP_API wp_status wp_match_new(wp_reader *source, const wp_reader *target, const wp_rules *rules,
                              wp_match **out, wp_error *error);
WP_API void wp_match_free(wp_match *match);
WP_API size_t wp_match_count(const wp_match *match);
WP_API const wp_pair *wp_match_pair(const wp_match *match, size_t index);
/* A summary and a table. The text is the caller's to free(). */
WP_API wp_status wp_match_format(const wp_match *match, char **out, wp_error *error);

/* WP_MISMATCH if nothing would load or, with `strict`, if anything is unused, missing or
 * mismatched. The message proposes rules in `syntax`. */
WP_API wp_status wp_match_check(const wp_match *match, bool strict, wp_syntax syntax,
                                wp_error *error);

/* Guesses, from prefixes, likeness and shapes, rules to use in place of the match's. `out` gets
 * NULL if it finds none that load more. */
WP_API wp_status wp_match_propose(const wp_match *match, wp_rules **out, wp_error *error);

/* WP_MISMATCH if the target ties tensors whose sources differ. It reads only such sources. */
WP_API wp_status wp_match_check_ties(const wp_match *match, wp_error *error);

/* Checks the ties, then fills the target's tensors that are WP_LOADED with wp_reader_read_as. */
WP_API wp_status wp_match_load(const wp_match *match, const wp_io *io, wp_error *error);

/* One tensor to fill. Dimension i of the target is dimension axes[i] of the entry, unless that is
 * NULL. The target has any dtype that the entry's can be cast to. */
typedef struct wp_read_as {
    size_t entry;
    const uint8_t *axes;
    wp_tensor target;
} wp_read_as;

/* As wp_reader_read, in bounded memory. */
WP_API wp_status wp_reader_read_as(wp_reader *reader, const wp_read_as *reads, size_t count,
                                   const wp_io *io, wp_error *error);

/* ---- Converting ------------------------------------------------------------------------------ */

typedef struct wp_convert_options {
    size_t struct_size;
    /* "waypost", "safetensors" or "npz". NULL goes by `shard_bytes` and the path's ending. */
    const char *format;
    const wp_rules *rules;
    /* Write a folder of safetensors files of about this size, with an index. */
    uint64_t shard_bytes;
    /* Replace a file, a checkpoint or a folder of nothing but shards. Else these give WP_EXISTS. */
    bool overwrite;
    const wp_io *io; /* for its threads and progress */
    void *context;
    /* Told what was written, and as a warning of whatever the format could not hold. */
    void (*on_message)(void *context, wp_level level, const char *message);
} wp_convert_options;

/* Writes what `source` holds to `path`, atomically and durably, in bounded memory. */
WP_API wp_status wp_convert(wp_reader *source, const char *path, const wp_convert_options *options,
                            wp_error *error);

/* ---- Exporting ------------------------------------------------------------------------------- */

/* The branch of a run's state that says how to export its models. Readers do not show it. */
#define WP_RECIPES_KEY "__export__"

typedef struct wp_export_options {
    size_t struct_size;
    bool has_step; /* the latest commit of `step`, not the newest checkpoint */
    int64_t step;
    bool best;            /* or the best by the run's first rule for that */
    const char *entry;    /* which model, where there are several: "student" or "model/encoder" */
    uint64_t shard_bytes; /* of a full model's files; 0 means 50 GB */
    const wp_io *io;      /* for its progress */
    void *context;
    /* Told what was written, and as a warning of what it lacks. */
    void (*on_message)(void *context, wp_level level, const char *message);
} wp_export_options;

/* Writes a model that a Python run saved as its framework's loader opens it, durably and in bounded
 * memory: a folder for from_pretrained, or a file for load_from_checkpoint. `run` is a run, a
 * checkpoint or the URL of one. `path` is new, or an empty folder. */
WP_API wp_status wp_export(const char *run, const char *path, const wp_export_options *options,
                           wp_error *error);

/* ---- Object storage -------------------------------------------------------------------------- */

/* A URL is "s3://bucket/prefix", or one that a registered wp_file_system opens. For S3,
 * credentials, region and endpoint come from the AWS_* variables and profile files. A mirror may
 * also be a folder. */

/* Names a shell command that finds credentials where Waypost does not: roles, single sign-on and
 * the machine's own identity. It prints what a credential_process does, or nothing if there are
 * none, or exits with 1 after printing a line that says why it failed. It serves every URL that the
 * process opens from now on. `command` is borrowed until it is replaced, and may be NULL. */
WP_API void wp_credentials_set_chain(const char *command);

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

/* ---- A store of your own --------------------------------------------------------------------- */

typedef enum wp_file_action {
    WP_FILE_LIST,   /* wp_file_reply_file for each file below the folder, which may be missing */
    WP_FILE_READ,   /* wp_file_reply_bytes with a range, or with as much of it as there is */
    WP_FILE_WRITE,  /* stores `data`. With `only_new`, a file that is there gives WP_EXISTS. */
    WP_FILE_UPLOAD, /* stores this machine's file `path`, as said below */
    WP_FILE_REMOVE,
    WP_FILE_SWEEP /* may remove what killed writes left, in checkpoints up to `commit` */
} wp_file_action;

#define WP_FILE_WHOLE UINT64_MAX

/* Always handled by pointer, so that it can grow. */
typedef struct wp_file_request {
    wp_file_action action;
    const char *name; /* below the URL, as in "000012-step-1200/manifest.json", or "" for the URL */
    uint64_t offset;
    uint64_t size_bytes; /* a read may ask for WP_FILE_WHOLE */
    const void *data;
    bool only_new;
    const char *path;
    const char *equal; /* NULL, or the name of a file with the same bytes, to copy in the store */
    uint64_t commit;
} wp_file_request;

/* An upload heeds `only_new` too, and reports to wp_file_reply_progress. It ends with
 * wp_file_reply_file for what it stored, or else that is read back to tell it from another
 * writer's.
 *
 * Each returns false once the answer is no longer wanted. Give up then, with any error. */
typedef struct wp_file_reply wp_file_reply;
/* `name` is below the URL. `modified_ns` is 0 if unknown. `version` changes with the content. */
WP_API bool wp_file_reply_file(wp_file_reply *reply, const char *name, uint64_t size_bytes,
                               int64_t modified_ns, const char *version);
WP_API bool wp_file_reply_bytes(wp_file_reply *reply, const void *data, size_t size_bytes);
WP_API bool wp_file_reply_progress(wp_file_reply *reply, uint64_t size_bytes, bool were_sent);

typedef struct wp_file_system {
    size_t struct_size;
    void *context;
    /* Should not wait for a network. */
    wp_status (*open)(void *context, const char *url, void **place, wp_error *error);
    /* Runs on many threads at once, and may block. A stored file must be durable on return, and
     * should appear whole or not at all. A missing one gives WP_NOT_FOUND. */
    wp_status (*serve)(void *place, const wp_file_request *request, wp_file_reply *reply,
                       wp_error *error);
    /* On any thread, after the last request has ended. */
    void (*close)(void *place);
} wp_file_system;

/* From now on it opens this process's URLs other than s3://, file:// and http(s)://. It is not
 * copied, and must last for good. NULL takes it away. */
WP_API wp_status wp_file_system_register(const wp_file_system *system, wp_error *error);

/* ---- Data order ------------------------------------------------------------------------------ */

/* Every result in this section is the same in all releases and on all machines. */

/* The sample at `position` (below `count`) in the shuffle of an epoch. Constant time and memory. */
WP_API uint64_t wp_order_index(uint64_t seed, uint64_t epoch, uint64_t count, uint64_t position);

/* A seed for the random choices about one position. Streams give unrelated seeds for it. */
WP_API uint64_t wp_order_seed(uint64_t seed, uint64_t epoch, uint64_t position, uint32_t stream);

/* Batches for one rank. A global batch is `batch_size * world_size` consecutive positions, dealt to
 * the ranks in turn, so the global sequence depends only on that product. */
typedef struct wp_order {
    size_t struct_size;
    uint64_t seed;
    uint64_t count;
    uint64_t batch_size;
    int rank;
    int world_size; /* 0 means 1 */
    bool shuffle;
    /* Otherwise the last global batch is short, and is filled up to a multiple of the ranks with
     * samples from the start of the epoch, so that every rank takes the same number of steps. */
    bool drop_last;
} wp_order;

/* Where the data stands. Save it with wp_run_add_bytes. It is the same on every rank. */
typedef struct wp_cursor {
    uint64_t epoch;
    uint64_t position; /* samples taken in this epoch by all ranks together */
} wp_cursor;

/* The batches left in an epoch from `position` on. */
WP_API uint64_t wp_order_batches(const wp_order *order, uint64_t position);

/* Writes this rank's next batch, up to `batch_size` samples, and moves the cursor past it.
 * `positions` may be NULL. At the end of an epoch it returns 0 and moves to the next epoch. */
WP_API size_t wp_order_next(const wp_order *order, wp_cursor *cursor, uint64_t *indices,
                            uint64_t *positions);

/* A shuffle for data that is read in sequence. The shards are laid end to end, shard
 * wp_order_index(seed, epoch, shards, i) in place i, and that line is cut into virtual shards.
 * These take turns to give samples, each from one shuffled window at a time. */
typedef struct wp_stream {
    size_t struct_size;
    uint64_t seed;
    uint64_t count;          /* samples in all shards together */
    uint64_t virtual_shards; /* 0 means 1 */
    uint64_t window_samples; /* 0 means 1 */
    uint64_t turn_samples;   /* given in one turn, usually one rank's batch; 0 means 1 */
} wp_stream;

typedef struct wp_stream_place {
    uint64_t virtual_shard;
    uint64_t window_start; /* in the line of shards */
    uint64_t window_samples;
    uint64_t index; /* in the window */
} wp_stream_place;

/* Where the sample at one position of an epoch is. Positions past the end wrap around. */
WP_API wp_stream_place wp_stream_locate(const wp_stream *stream, uint64_t epoch, uint64_t position);

/* A generator whose whole state is this struct. Save it with wp_run_add_bytes. */
typedef struct wp_random {
    uint64_t state[4];
} wp_random;

WP_API void wp_random_seed(wp_random *random, uint64_t seed);
WP_API uint64_t wp_random_next(wp_random *random);
WP_API uint64_t wp_random_below(wp_random *random, uint64_t bound); /* unbiased; 0 for bound 0 */
WP_API double wp_random_uniform(wp_random *random);                 /* in [0, 1) */

#ifdef __cplusplus
}
#endif

#endif
