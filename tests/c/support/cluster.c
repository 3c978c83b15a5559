#include "support/cluster.h"

#include "base/checked.h"

#include <stdio.h>
#include <string.h>

test_cluster cluster;

static const char *folder_letters;
static int64_t last_step;

int cluster_enter(void **state) {
    memset(&cluster, 0, offsetof(test_cluster, ranks));
    cluster.keep.struct_size = sizeof cluster.keep;
    cluster.options =
        (wp_run_options){sizeof cluster.options, .every_steps = 1, .keep = &cluster.keep};
    return scratch_enter_memory(state);
}

int cluster_leave(void **state) {
    disk_reset();
    for (int rank = 0; rank < TEAM_MAX; rank++) {
        wp_buffer_free(&cluster.ranks[rank].log);
    }
    return scratch_leave(state);
}

static uint8_t row_value(const cluster_rank *self, int64_t row, int64_t step) {
    return (uint8_t)(step * CLUSTER_ROWS + self->first_row + row);
}

static void fill(cluster_rank *self, int64_t step) {
    for (int i = 0; i < CLUSTER_LAYERS * CLUSTER_WIDTH; i++) {
        self->layers[i / CLUSTER_WIDTH][i % CLUSTER_WIDTH] = (int32_t)step * 1000 + i;
    }
    for (int64_t row = 0; row < self->rows; row++) {
        memset(self->table + row * CLUSTER_ROW_BYTES, row_value(self, row, step),
               CLUSTER_ROW_BYTES);
    }
    self->own = (int32_t)step * 100 + self->rank;
}

bool cluster_holds(const cluster_rank *self, int64_t step) {
    bool holds = self->own == step * 100 + self->rank % self->saved_by;
    for (int i = 0; i < CLUSTER_LAYERS * CLUSTER_WIDTH; i++) {
        holds = holds && self->layers[i / CLUSTER_WIDTH][i % CLUSTER_WIDTH] == step * 1000 + i;
    }
    for (int64_t row = 0; row < self->rows; row++) {
        const uint8_t *bytes = self->table + row * CLUSTER_ROW_BYTES;
        holds = holds && *bytes == row_value(self, row, step) &&
                memcmp(bytes, bytes + 1, CLUSTER_ROW_BYTES - 1) == 0;
    }
    return holds;
}

static void keep_message(void *context, wp_level level, const char *message) {
    (void)level;
    wp_buffer_printf(&((cluster_rank *)context)->log, "%s\n", message);
}

static wp_status add_state(cluster_rank *self, wp_error *error) {
    static const char *const names[] = {"layer/0", "layer/1", "layer/2", "layer/3"};
    const int64_t width[] = {CLUSTER_WIDTH};
    const int64_t one[] = {1};
    const int64_t row[] = {CLUSTER_ROW_BYTES};
    const int64_t whole[] = {CLUSTER_ROWS, CLUSTER_ROW_BYTES};
    const int64_t shape[] = {self->rows, CLUSTER_ROW_BYTES};
    const int64_t start[] = {self->first_row, 0};
    const wp_tensor shard = {
        WP_UINT8,      2, shape, self->table, .placement = WP_SHARDED, .full_shape = whole,
        .start = start};
    const wp_tensor frozen = {WP_UINT8,           1, row, self->frozen, .flags = WP_FROZEN,
                              .placement = WP_OWN};
    for (int i = 0; i < CLUSTER_LAYERS; i++) {
        const wp_tensor layer = {WP_INT32, 1, width, self->layers[i], .placement = WP_REPLICATED};
        WP_TRY(wp_run_add_tensor(self->run, names[i], &layer, error));
    }
    WP_TRY(cluster.has_frozen ? wp_run_add_tensor(self->run, "frozen", &frozen, error) : WP_OK);
    WP_TRY(wp_run_add_tensor(self->run, "table", &shard, error));
    return wp_run_add_tensor(
        self->run, "own", &(wp_tensor){WP_INT32, 1, one, &self->own, .placement = WP_OWN}, error);
}

static wp_status open_run(cluster_rank *self, team_member *member) {
    const char folder[] = {folder_letters[self->rank], '\0'};
    int64_t rows = (CLUSTER_ROWS + self->size - 1) / self->size;
    wp_run_options options = cluster.options;
    options.group = &member->group;
    options.context = self;
    options.on_message = keep_message;
    if (cluster.mirror_of_last_rank && self->rank == self->size - 1) {
        options.mirror = cluster.mirror_of_last_rank;
    }
    if (cluster.lacks_votes) {
        member->group.vote_start = NULL;
        member->group.vote_finish = NULL;
    }
    member->group.timeout_ns = cluster.timeout_ns;
    self->first_row = (int64_t)wp_min(self->rank * rows, CLUSTER_ROWS);
    self->rows = (int64_t)wp_min(rows, CLUSTER_ROWS - self->first_row);
    fill(self, 0);
    memset(self->frozen, self->rank, sizeof self->frozen);
    WP_TRY(cluster.before_open ? cluster.before_open(self) : WP_OK);
    WP_TRY(wp_run_open(folder, &options, &self->run, self->error));
    WP_TRY(add_state(self, self->error));
    WP_TRY(wp_run_resume(self->run, self->error));
    const wp_checkpoint *restored = wp_run_restored(self->run);
    self->saved_by = restored ? restored->world_size : self->size;
    self->resumed_step = cluster_holds(self, wp_run_step(self->run)) ? wp_run_step(self->run) : -1;
    return WP_OK;
}

static wp_status train(team_member *member) {
    cluster_rank *self = &cluster.ranks[member->rank];
    self->rank = member->rank;
    self->size = member->size;
    self->error = &member->error;
    self->run = NULL;
    wp_buffer_free(&self->log);
    wp_status status = open_run(self, member);
    while (status == WP_OK && wp_run_step(self->run) < last_step) {
        int64_t step = wp_run_step(self->run) + 1;
        fill(self, step);
        status = wp_run_advance(self->run, self->error);
        status =
            status == WP_OK && cluster.after_advance ? cluster.after_advance(self, step) : status;
    }
    status = status == WP_OK && cluster.before_close ? cluster.before_close(self) : status;
    if (status == WP_OK) {
        return wp_run_close(self->run, self->error);
    }
    (void)wp_run_abandon(self->run, NULL);
    return status;
}

void cluster_run(const char *folders, int64_t steps) {
    folder_letters = folders;
    last_step = steps;
    team_run((int)strlen(folders), train);
}

void cluster_expect(const char *folders, int64_t steps, wp_status status, const char *words) {
    cluster_run(folders, steps);
    for (size_t rank = 0; folders[rank]; rank++) {
        test_error = team[rank].error;
        assert_fails(team[rank].status, status, words);
    }
}

void cluster_train(const char *folders, int64_t resumed_step, int64_t steps) {
    cluster_expect(folders, steps, WP_OK, "");
    for (size_t rank = 0; folders[rank]; rank++) {
        assert_int_equal(cluster.ranks[rank].resumed_step, resumed_step);
    }
}

const char *cluster_steps(const char *path) {
    static char text[256];
    wp_listing *listing = NULL;
    *text = '\0';
    assert_ok(wp_listing_open(path, NULL, &listing, &test_error));
    for (size_t i = 0; i < wp_listing_count(listing); i++) {
        const wp_checkpoint *one = wp_listing_get(listing, i);
        size_t size = strlen(text);
        (void)snprintf(text + size, sizeof text - size, "%s%d%s", i ? " " : "", (int)one->step,
                       one->damage ? "!" : "");
    }
    wp_listing_free(listing);
    return text;
}

wp_status cluster_verify(const char *path) {
    wp_listing *listing = NULL;
    wp_status status = wp_listing_open(path, NULL, &listing, &test_error);
    for (size_t i = 0; status == WP_OK && i < wp_listing_count(listing); i++) {
        wp_reader *reader = NULL;
        status = wp_reader_open(wp_listing_get(listing, i)->path, NULL, &reader, &test_error);
        status = status == WP_OK ? wp_reader_verify(reader, NULL, &test_error) : status;
        wp_reader_close(reader);
    }
    wp_listing_free(listing);
    return status;
}
