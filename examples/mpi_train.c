/* Data-parallel linear regression over MPI that can be killed at any moment. Started again on as
 * many ranks it ends with the same bits, and it also resumes on another number of ranks.
 *
 *     mpirun -n 4 mpi_train RUN_FOLDER [STEPS]
 *
 * The state shows the three placements: the weights are replicated, the momentum is sharded, and
 * each rank has a generator of its own. */
#include <waypost.h>

#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 50, BATCH = 8, DEFAULT_STEPS = 2000 };

/* ---- The collectives that Waypost needs ------------------------------------------------------ */

/* Communicators of their own keep them apart from training's collectives and from each other.
 * MPI's default error handler ends the job, so these cannot fail. */
typedef struct channels {
    MPI_Comm gathers;
    MPI_Comm votes;
    MPI_Request open_vote;
    int32_t vote;
} channels;

static wp_status all_gather(void *context, const void *mine, void *all, size_t size_bytes,
                            wp_error *error) {
    const channels *mpi = context;
    (void)error;
    MPI_Allgather(mine, (int)size_bytes, MPI_BYTE, all, (int)size_bytes, MPI_BYTE, mpi->gathers);
    return WP_OK;
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the request spans two callbacks. */
static wp_status vote_start(void *context, int32_t vote, wp_error *error) {
    channels *mpi = context;
    (void)error;
    mpi->vote = vote;
    MPI_Iallreduce(MPI_IN_PLACE, &mpi->vote, 1, MPI_INT32_T, MPI_MAX, mpi->votes, &mpi->open_vote);
    return WP_OK;
}

static wp_status vote_finish(void *context, int32_t *highest, wp_error *error) {
    channels *mpi = context;
    (void)error;
    MPI_Wait(&mpi->open_vote, MPI_STATUS_IGNORE);
    *highest = mpi->vote;
    return WP_OK;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

/* ---- The model ------------------------------------------------------------------------------- */

typedef struct model {
    double weights[FEATURES];
    int64_t first; /* this rank updates `count` weights from here, and has their momentum */
    int64_t count;
    double momentum[FEATURES];
    wp_random random;
} model;

static void train_step(model *m, int world_size) {
    double gradient[FEATURES] = {0};
    double change[FEATURES] = {0};
    for (int sample = 0; sample < BATCH; sample++) {
        double x[FEATURES];
        double miss = wp_random_uniform(&m->random) - 0.5;
        for (int i = 0; i < FEATURES; i++) {
            x[i] = wp_random_uniform(&m->random) - 0.5;
            miss += (m->weights[i] - i) * x[i]; /* the true weights are 0, 1, 2, ... */
        }
        for (int i = 0; i < FEATURES; i++) {
            gradient[i] += miss * x[i] / (BATCH * world_size);
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, gradient, FEATURES, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (int64_t i = 0; i < m->count; i++) {
        m->momentum[i] = 0.9 * m->momentum[i] + gradient[m->first + i];
        change[m->first + i] = -0.02 * m->momentum[i];
    }
    MPI_Allreduce(MPI_IN_PLACE, change, FEATURES, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < FEATURES; i++) {
        m->weights[i] += change[i];
    }
}

/* ---- The run --------------------------------------------------------------------------------- */

static void print_message(void *context, wp_level level, const char *message) {
    (void)context;
    (void)level;
    (void)fprintf(stderr, "%s\n", message);
}

static wp_status add_state(wp_run *run, model *m, wp_error *error) {
    const int64_t whole = FEATURES;
    wp_tensor weights = {WP_FLOAT64, 1, &whole, m->weights, .placement = WP_REPLICATED};
    wp_tensor momentum = {
        WP_FLOAT64,        1, &m->count, m->momentum, .placement = WP_SHARDED, .full_shape = &whole,
        .start = &m->first};
    wp_status status = wp_run_add_tensor(run, "weights", &weights, error);
    if (status == WP_OK) {
        status = wp_run_add_tensor(run, "momentum", &momentum, error);
    }
    return status == WP_OK ? wp_run_add_bytes(run, "random", &m->random, sizeof m->random, error)
                           : status;
}

static wp_status train(const char *folder, int64_t steps, const wp_group *group, wp_error *error) {
    model m = {.first = FEATURES * group->rank / group->world_size};
    m.count = FEATURES * (group->rank + 1) / group->world_size - m.first;
    wp_random_seed(&m.random, (uint64_t)group->rank);

    wp_run *run = NULL;
    wp_keep keep = {sizeof keep, .last = 3};
    wp_run_options options = {sizeof options, .every_steps = 500, .handle_signals = true,
                              .keep = &keep,  .group = group,     .on_message = print_message};
    wp_status status = wp_run_open(folder, &options, &run, error);
    status = status == WP_OK ? add_state(run, &m, error) : status;
    status = status == WP_OK ? wp_run_resume(run, error) : status;
    /* New ranks get a copy of an old rank's generator, and must not draw the same samples. */
    if (status == WP_OK && wp_run_restored(run) &&
        group->rank >= wp_run_restored(run)->world_size) {
        wp_random_seed(&m.random, wp_random_next(&m.random) + (uint64_t)group->rank);
    }
    while (status == WP_OK && wp_run_step(run) < steps) {
        train_step(&m, group->world_size);
        status = wp_run_advance(run, error);
    }
    if (status != WP_OK) {
        (void)wp_run_abandon(run, NULL);
        return status;
    }
    if (group->rank == 0) {
        printf("After %" PRId64 " steps, weight 7 is %.17g.\n", wp_run_step(run), m.weights[7]);
    }
    return wp_run_close(run, error);
}

int main(int argc, char **argv) {
    int threading = 0;
    channels mpi = {.open_vote = MPI_REQUEST_NULL};
    wp_group group = {sizeof group, .context = &mpi, .all_gather = all_gather,
                      .vote_start = vote_start, .vote_finish = vote_finish};
    wp_error error;
    if (argc < 2) {
        (void)fprintf(stderr, "Usage: mpirun -n RANKS %s RUN_FOLDER [STEPS]\n", argv[0]);
        return 2;
    }
    /* Waypost has threads, but they never call MPI. */
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &group.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &group.world_size);
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi.gathers);
    MPI_Comm_dup(MPI_COMM_WORLD, &mpi.votes);

    int64_t steps = argc > 2 ? strtoll(argv[2], NULL, 10) : DEFAULT_STEPS;
    wp_status status = train(argv[1], steps, &group, &error);
    if (status != WP_OK && status != WP_STOPPED) {
        (void)fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Finalize();
    return status == WP_STOPPED ? wp_exit_status() : 0;
}
