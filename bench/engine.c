/* Times the C library on GPT-2 small with AdamW, beside the machine's raw limits.
 *
 *     bench_engine [FOLDER [ROUNDS]]
 */
#include "raw.h"
#include "waypost.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LAYERS = 12, WIDTH = 768, PARAMETERS = 4 + 12 * LAYERS, MAX_ROUNDS = 64 };
enum { COPY, PAUSE, RAW_WRITE, DURABLE, BLOCKING, RAW_READ, RESTORE, MEASURES };

static wp_error error;
static size_t counts[PARAMETERS];
static size_t total_bytes;
static float *state;

static void check(wp_status status) {
    if (status != WP_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static void build_state(void) {
    static const size_t embeddings[] = {50257 * WIDTH, 1024 * WIDTH, WIDTH, WIDTH};
    static const size_t layer[] = {1, 1, 3 * WIDTH, 3, WIDTH, 1, 1, 1, 4 * WIDTH, 4, 4 * WIDTH, 1};
    wp_random random;
    for (size_t i = 0; i < PARAMETERS; i++) {
        counts[i] = i < 4 ? embeddings[i] : layer[(i - 4) % 12] * WIDTH;
        total_bytes += 3 * counts[i] * sizeof(float);
    }
    state = raw_allocate(total_bytes);
    wp_random_seed(&random, 1);
    for (size_t i = 0; i < total_bytes / sizeof(float); i++) {
        state[i] = (float)wp_random_uniform(&random);
    }
}

/* Every tensor changes, so that nothing is linked. */
static void train(float change) {
    for (size_t i = 0; i < total_bytes / sizeof(float); i += 256) {
        state[i] += change;
    }
}

static uint64_t checksum(void) {
    uint64_t sum = 0;
    for (size_t at = 0; at < total_bytes; at += sizeof sum) {
        uint64_t word = 0;
        memcpy(&word, (const char *)state + at, sizeof word);
        sum = sum * 31 + word;
    }
    return sum;
}

static wp_run *open_run(const char *folder, bool blocking) {
    static const char *const groups[] = {"model", "optimizer/mean", "optimizer/variance"};
    wp_run_options options = {sizeof options, .every_steps = 1, .blocking = blocking};
    wp_run *run = NULL;
    float *data = state;
    check(wp_run_open(folder, &options, &run, &error));
    for (size_t i = 0; i < 3 * PARAMETERS; i++) {
        char name[64];
        (void)snprintf(name, sizeof name, "%s/%zu", groups[i / PARAMETERS], i % PARAMETERS);
        check(wp_run_add_array(run, name, WP_FLOAT32, data, counts[i % PARAMETERS], &error));
        data += counts[i % PARAMETERS];
    }
    check(wp_run_resume(run, &error));
    return run;
}

static int remove_one(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts;
    (void)kind;
    return walk->level && !strstr(path, ".lock") ? remove(path) : 0;
}

static void empty(const char *folder) {
    (void)nftw(folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static double status_mib(const char *key) {
    char text[8192] = "";
    int fd = open("/proc/self/status", O_RDONLY);
    const char *line = fd >= 0 && read(fd, text, sizeof text - 1) > 0 ? strstr(text, key) : NULL;
    close(fd);
    return line ? strtod(line + strlen(key), NULL) / 1024 : 0;
}

/* Comes first, because the peak never falls. */
static void report_memory(void) {
    double before = status_mib("VmRSS:");
    for (int blocking = 1; blocking >= 0; blocking--) {
        wp_run *run = open_run("memory", blocking);
        for (int i = 0; i < 2; i++) {
            train(1);
            check(wp_run_advance(run, &error));
        }
        check(wp_run_close(run, &error));
        double copy = blocking ? 0 : (double)total_bytes / (1 << 20);
        printf("Peak memory added by a %s save: %s%.0f MiB\n", blocking ? "blocking" : "background",
               blocking ? "" : "one copy of the state + ", status_mib("VmHWM:") - before - copy);
        empty("memory");
    }
}

/* A disk goes on discarding deleted blocks for a while, so every write starts after the same rest.
 */
static void rest(void) {
    sync();
    usleep(500000);
    train(1);
}

static void measure(wp_run *background, void *spare, double times[MEASURES]) {
    rest();
    times[COPY] = raw_copy(spare, state, total_bytes);
    times[RAW_WRITE] = raw_write("raw", spare, total_bytes, 8);
    times[RAW_READ] = raw_read("raw", spare, total_bytes, 8);
    unlink("raw");

    rest();
    double start = raw_now();
    check(wp_run_advance(background, &error));
    times[PAUSE] = raw_now() - start;
    check(wp_run_wait(background, &error));
    times[DURABLE] = raw_now() - start;
    empty("background");

    wp_run *run = open_run("blocking", true);
    rest();
    start = raw_now();
    check(wp_run_advance(run, &error));
    times[BLOCKING] = raw_now() - start;
    check(wp_run_abandon(run, &error));

    uint64_t expected = checksum();
    train(-1);
    start = raw_now();
    run = open_run("blocking", true);
    times[RESTORE] = raw_now() - start;
    check(checksum() == expected ? WP_OK : wp_error_set(&error, WP_CORRUPT, "A wrong restore."));
    check(wp_run_abandon(run, &error));
    empty("blocking");
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int limit;
    } rows[] = {{"Threaded memcpy", -1},
                {"Pause", COPY},
                {"Direct write and fsync", -1},
                {"Save until durable", RAW_WRITE},
                {"Blocking save", RAW_WRITE},
                {"Direct read", -1},
                {"Cold restore, verified", RAW_READ}};
    static double times[MEASURES][MAX_ROUNDS];
    char folder[4096];
    long rounds = argc > 2 ? strtol(argv[2], NULL, 10) : 31;
    (void)snprintf(folder, sizeof folder, "%s/waypost-bench-XXXXXX", argc > 1 ? argv[1] : "build");
    if (rounds < 1 || rounds > MAX_ROUNDS || !mkdtemp(folder) || chdir(folder) != 0) {
        (void)fprintf(stderr, "Give a folder to write in, and 1 to %d rounds.\n", MAX_ROUNDS);
        return 2;
    }
    build_state();
    printf("%.2f GB in %d tensors; the median and range of %ld interleaved rounds\n",
           (double)total_bytes / 1e9, 3 * PARAMETERS, rounds);
    report_memory();
    void *spare = raw_allocate(total_bytes);
    wp_run *background = open_run("background", false);
    /* Round -1 is not counted: it runs before the staging area is warm. */
    for (long round = -1; round < rounds; round++) {
        double measured[MEASURES];
        measure(background, spare, measured);
        for (int m = 0; round >= 0 && m < MEASURES; m++) {
            times[m][round] = measured[m];
        }
    }
    check(wp_run_abandon(background, &error));
    for (int m = 0; m < MEASURES; m++) {
        qsort(times[m], (size_t)rounds, sizeof(double), compare);
        printf("%-24s %.3f s (%.3f-%.3f)", rows[m].name, times[m][rounds / 2], times[m][0],
               times[m][rounds - 1]);
        if (rows[m].limit >= 0) {
            printf("  %.2f of the limit", times[m][rounds / 2] / times[rows[m].limit][rounds / 2]);
        }
        printf("\n");
    }
    static const char *const runs[] = {"memory", "background", "blocking"};
    for (size_t i = 0; i < 3; i++) {
        char lock[64];
        (void)snprintf(lock, sizeof lock, "%s/.waypost.lock", runs[i]);
        unlink(lock);
        rmdir(runs[i]);
    }
    return chdir("..") || rmdir(strrchr(folder, '/') + 1);
}
