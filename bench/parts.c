/* How the work of one rank grows with the number of ranks: the commit on rank 0, and the opening of
 * a checkpoint, which every rank does.
 *
 *     bench_parts [FOLDER [ROUNDS [RANKS...]]]
 *
 * Ranks are threads. Each has a tiny shard of as many tensors as GPT-2 small with AdamW has, and a
 * generator's worth of bytes of its own, so the manifest is as long as a real job's. */
#include "raw.h"
#include "waypost.h"

#include <ftw.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { TENSORS = 444, GENERATOR_BYTES = 10000, MAX_RANKS = 4096, MAX_ROUNDS = 15 };

typedef struct rank_state {
    int rank;
    long gathers;
    const void *offer;
    float shards[TENSORS];
    char generator[GENERATOR_BYTES];
} rank_state;

static rank_state *ranks;
static int world_size;
static long rounds;
static pthread_barrier_t barrier;
static atomic_long arrivals;
static double committed_at;
static double commit_s[MAX_ROUNDS];

static void check(wp_status status, const wp_error *error) {
    if (status != WP_OK) {
        (void)fprintf(stderr, "%s\n", error->message);
        _exit(1);
    }
}

static wp_status all_gather(void *context, const void *mine, void *all, size_t size,
                            wp_error *error) {
    rank_state *self = context;
    (void)error;
    self->offer = mine;
    self->gathers++;
    arrivals++;
    pthread_barrier_wait(&barrier);
    for (int rank = 0; rank < world_size; rank++) {
        memcpy((char *)all + (size_t)rank * size, ranks[rank].offer, size);
    }
    pthread_barrier_wait(&barrier);
    return WP_OK;
}

static wp_status note_commit(void *context, const wp_checkpoint *checkpoint, wp_error *error) {
    (void)context;
    (void)checkpoint;
    (void)error;
    committed_at = raw_now();
    return WP_OK;
}

static void add_state(wp_run *run, rank_state *self, wp_error *error) {
    const int64_t shape[] = {1, 1};
    const int64_t whole[] = {world_size, 1};
    const int64_t start[] = {self->rank, 0};
    for (int i = 0; i < TENSORS; i++) {
        char name[64];
        wp_tensor shard = {WP_FLOAT32,
                           2,
                           shape,
                           &self->shards[i],
                           .flags = WP_DEFERRED,
                           .placement = WP_SHARDED,
                           .full_shape = whole,
                           .start = start};
        (void)snprintf(name, sizeof name, "optimizer/state/h.%d.attn.c_attn.weight/exp_avg", i);
        check(wp_run_add_tensor(run, name, &shard, error), error);
    }
    (void)snprintf(self->generator, sizeof self->generator, "%d", self->rank);
    check(wp_run_add_bytes(run, "generator", self->generator, GENERATOR_BYTES, error), error);
}

/* Rank 0 holds its fence until the others have written their parts and wait in the next gather, so
 * that their work on the same processors is not counted as its own. */
static double time_commit(wp_run *run, const rank_state *self, wp_error *error) {
    while (arrivals < (self->gathers + 1) * world_size - 1) {
        usleep(1000);
    }
    double began = raw_now();
    check(wp_run_wait(run, error), error);
    return committed_at - began;
}

static void *rank_main(void *argument) {
    rank_state *self = argument;
    wp_run *run = NULL;
    wp_error error;
    wp_io io = {sizeof io, .threads = 1};
    wp_keep keep = {sizeof keep, .last = 1};
    wp_group group = {sizeof group, self->rank, world_size, self, .all_gather = all_gather};
    /* A limit of one byte spares all ranks but the first a staging area. */
    wp_run_options options = {sizeof options,
                              .every_steps = 1,
                              .keep = &keep,
                              .staging_limit_bytes = self->rank > 0,
                              .io = &io,
                              .group = &group,
                              .on_commit = note_commit};
    check(wp_run_open("run", &options, &run, &error), &error);
    add_state(run, self, &error);
    check(wp_run_resume(run, &error), &error);
    for (long round = 0; round < rounds; round++) {
        self->shards[0]++;
        check(wp_run_advance(run, &error), &error);
        if (self->rank == 0) {
            commit_s[round] = time_commit(run, self, &error);
        } else {
            check(wp_run_wait(run, &error), &error);
        }
    }
    check(wp_run_abandon(run, &error), &error);
    return NULL;
}

static void run_ranks(void) {
    static pthread_t threads[MAX_RANKS];
    arrivals = 0;
    ranks = calloc((size_t)world_size, sizeof *ranks);
    pthread_barrier_init(&barrier, NULL, (unsigned)world_size);
    for (int rank = 0; rank < world_size; rank++) {
        if (ranks) {
            ranks[rank].rank = rank;
        }
        if (!ranks || pthread_create(&threads[rank], NULL, rank_main, &ranks[rank]) != 0) {
            (void)fprintf(stderr, "This machine cannot hold %d ranks.\n", world_size);
            _exit(1);
        }
    }
    for (int rank = 0; rank < world_size; rank++) {
        pthread_join(threads[rank], NULL);
    }
    pthread_barrier_destroy(&barrier);
    free(ranks);
}

static double time_open(double *manifest_mb) {
    wp_reader *reader = NULL;
    wp_reader_options options = {sizeof options, .rank = world_size - 1};
    wp_error error;
    char path[4096];
    struct stat facts;
    double began = raw_now();
    check(wp_reader_open("run", &options, &reader, &error), &error);
    double seconds = raw_now() - began;
    (void)snprintf(path, sizeof path, "%s/manifest.json", wp_reader_path(reader));
    *manifest_mb = stat(path, &facts) == 0 ? (double)facts.st_size / 1e6 : 0;
    wp_reader_close(reader);
    return seconds;
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static void print_times(double *seconds) {
    qsort(seconds, (size_t)rounds, sizeof *seconds, compare);
    printf(" %.3f (%.3f-%.3f) | %.2f |", seconds[rounds / 2], seconds[0], seconds[rounds - 1],
           1e3 * seconds[rounds / 2] / world_size);
}

static int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *where) {
    (void)facts;
    (void)kind;
    (void)where;
    return remove(path);
}

static bool measure(long count) {
    double open_s[MAX_ROUNDS];
    double manifest_mb = 0;
    if (count < 2 || count > MAX_RANKS) {
        (void)fprintf(stderr, "Give 2 to %d ranks.\n", MAX_RANKS);
        return false;
    }
    world_size = (int)count;
    run_ranks();
    for (long round = 0; round < rounds; round++) {
        open_s[round] = time_open(&manifest_mb);
    }
    printf("| %d | %.1f |", world_size, manifest_mb);
    print_times(commit_s);
    print_times(open_s);
    printf("\n");
    return nftw("run", remove_one, 8, FTW_DEPTH | FTW_PHYS) == 0;
}

int main(int argc, char **argv) {
    char folder[4096];
    struct rlimit files;
    rounds = argc > 2 ? strtol(argv[2], NULL, 10) : 3;
    (void)snprintf(folder, sizeof folder, "%s/waypost-bench-XXXXXX", argc > 1 ? argv[1] : "build");
    if (rounds < 1 || rounds > MAX_ROUNDS || !mkdtemp(folder) || chdir(folder) != 0) {
        (void)fprintf(stderr, "Give a folder to write in, and 1 to %d rounds.\n", MAX_ROUNDS);
        return 2;
    }
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
    printf("%d sharded tensors; the median and range of %ld rounds\n\n", TENSORS, rounds);
    printf("| Parts | Manifest, MB | Commit, s | ms per part | Open, s | ms per part |\n");
    printf("|---|---|---|---|---|---|\n");
    bool good = argc > 3 || (measure(128) && measure(1024));
    for (int i = 3; good && i < argc; i++) {
        good = measure(strtol(argv[i], NULL, 10));
    }
    return chdir("..") || rmdir(strrchr(folder, '/') + 1) || !good;
}
