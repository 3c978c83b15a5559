/* Random histories of saves, kills, rollbacks, requeues, pins, damage, NaN, stray files, lost
 * locks, full disks and changing rules. After each event the run on disk must equal a model that is
 * a list and the retention rules in their plainest form.
 */
#include "support/job.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { HISTORIES = 30, EVENTS = 60, MAX_SAVED = 8 * EVENTS, TENSORS = 2 };

/* Damage in a data file shows only to a resume that reads it, and is noted at the next save. */
typedef enum harm { WHOLE, HIDDEN, SEEN, KNOWN } harm;

typedef struct saved {
    uint64_t commit;
    uint64_t parent;
    int64_t step;
    int64_t version;
    double loss;
    harm harm;
    bool pinned;
    bool unreadable;          /* its manifest, which alone tells what line it is on */
    int64_t healthy[TENSORS]; /* the commit from before that tensor's NaN, or -1 if it has none */
    int64_t resume_step;      /* of the job that saved it, or -1 */
} saved;

static saved list[MAX_SAVED];
static size_t count;
static wp_best best = {.metric = "loss"};
static wp_random dice;
static int64_t versions;
static saved current; /* what the open run last saved or resumed from */

static uint64_t parents[2 * MAX_SAVED]; /* by commit, also of those that are gone */
static bool only_live;
static size_t strays;

static size_t roll(size_t sides) {
    return wp_random_below(&dice, sides);
}

/* ---- The model ------------------------------------------------------------------------------- */

static bool is_newly_poisoned(const saved *one) {
    return one->healthy[0] == (int64_t)one->parent || one->healthy[1] == (int64_t)one->parent;
}

static bool is_abandoned(const saved *one) {
    const saved *tip = &list[count - 1];
    while (tip > one && (tip->unreadable || tip->commit == INT32_MAX)) {
        tip--;
    }
    uint64_t commit = tip->commit;
    while (commit > one->commit) {
        commit = parents[commit];
    }
    return commit != one->commit;
}

static bool is_replaced(const saved *one) {
    for (const saved *heir = one + 1; heir < list + count; heir++) {
        if (heir->parent == one->commit && heir->step == one->step && heir->harm != KNOWN &&
            is_abandoned(heir) == is_abandoned(one) && !is_newly_poisoned(heir) &&
            (heir->pinned || !one->pinned)) {
            return true;
        }
    }
    return false;
}

static bool counts(const saved *one) {
    return one->harm != KNOWN && !is_replaced(one) && !(only_live && is_abandoned(one));
}

static const saved *latest_up_to(int64_t commit) {
    const saved *latest = NULL;
    for (const saved *one = list; one < list + count && (int64_t)one->commit <= commit; one++) {
        latest = counts(one) ? one : latest;
    }
    return latest;
}

static bool is_last_healthy(const saved *one) {
    const saved *newest = latest_up_to(INT64_MAX);
    return one == latest_up_to(newest->healthy[0]) || one == latest_up_to(newest->healthy[1]);
}

static bool is_chosen(const saved *one) {
    if (one->harm == KNOWN || is_replaced(one)) {
        return one->harm == KNOWN;
    }
    int64_t period = job.keep.every_steps;
    bool opens_period = period && (one->step >= period || one->step == 0);
    bool last_finite = isfinite(one->loss);
    size_t newer = 0;
    size_t better = 0;
    for (const saved *other = list; other < list + count; other++) {
        if (!counts(other)) {
            continue;
        }
        newer += other > one && !other->pinned;
        better += other->loss < one->loss && !other->pinned && !is_newly_poisoned(other);
        last_finite &= !(other > one && isfinite(other->loss));
        opens_period &= !(period && other->step / period == one->step / period &&
                          (other->step < one->step || (other->step == one->step && other > one)));
    }
    bool among_best = job.keep.best_count && isfinite(one->loss) && better < best.count;
    return one->pinned || newer < job.keep.last || among_best || opens_period || last_finite ||
           is_last_healthy(one);
}

static bool is_kept(const saved *one) {
    only_live = true;
    const saved *tip = latest_up_to(INT64_MAX);
    only_live = tip && !is_abandoned(one);
    bool kept = is_chosen(one) &&
                (!tip || only_live || one->step > tip->step || one->pinned || one->harm == KNOWN);
    only_live = false;
    return kept;
}

static void change_harm(harm from, harm to) {
    for (size_t i = 0; i < count; i++) {
        list[i].harm = list[i].harm == from ? to : list[i].harm;
    }
}

static void keep_only(const bool *stays) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        list[kept] = list[i];
        kept += stays[i];
    }
    count = kept;
}

static void apply_rules(void) {
    bool stays[MAX_SAVED] = {false};
    change_harm(SEEN, KNOWN);
    for (size_t i = 0; i < count; i++) {
        stays[i] = is_kept(&list[i]);
    }
    keep_only(stays);
}

static int64_t resume_step(void) {
    return job.options.resume == WP_RESUME_STEP ? job.options.resume_step : -1;
}

static saved *latest_of(int64_t step) {
    for (size_t i = count; i-- > 0;) {
        if (list[i].step == step) {
            return &list[i];
        }
    }
    return NULL;
}

/* A step in the options counts until a checkpoint was saved under it. If it cannot be had, the user
 * takes it out. */
static void expect_resume(void) {
    const saved *newest = NULL;
    bool requeued = true;
    for (int abandoned = 0; abandoned < 2; abandoned++) {
        for (size_t i = count; i-- > 0 && !newest;) {
            if (is_abandoned(&list[i]) == abandoned) {
                newest = list[i].harm == WHOLE ? &list[i] : NULL;
                list[i].harm = list[i].harm == HIDDEN ? SEEN : list[i].harm;
                requeued &= !abandoned && list[i].resume_step == resume_step();
            }
        }
    }
    const saved *target = latest_of(resume_step());
    bool rolls_back = !requeued && target && target->harm == WHOLE && newest == &list[count - 1];
    job.options.resume = requeued || rolls_back ? job.options.resume : WP_RESUME_NEWEST;
    current = rolls_back ? *target : newest ? *newest : (saved){.healthy = {-1, -1}};
}

static saved plan_save(int64_t steps) {
    static const int64_t nans[TENSORS] = {JOB_NAN_WEIGHTS, JOB_NAN_MOMENTS};
    saved next = {.parent = current.commit,
                  .step = current.step + steps,
                  .version = ++versions,
                  .loss = roll(8) ? wp_random_uniform(&dice) : NAN,
                  .pinned = steps == 0 && current.pinned,
                  .resume_step = resume_step()};
    for (size_t i = 0; i < TENSORS; i++) {
        bool had = current.healthy[i] >= 0;
        bool has = had ? roll(6) > 0 : roll(12) == 0;
        next.version |= has ? nans[i] : 0;
        next.healthy[i] = !has ? -1 : had ? current.healthy[i] : (int64_t)current.commit;
    }
    return next;
}

/* ---- The disk -------------------------------------------------------------------------------- */

static const char *path_of(const saved *one) {
    return text_of("run/%06" PRIu64 "-step-%" PRIi64, one->commit, one->step);
}

static wp_listing *listing;

static size_t look(void) {
    wp_listing_free(listing);
    assert_ok(wp_listing_open("run", NULL, &listing, &test_error));
    return wp_listing_count(listing);
}

/* The model does not predict commit numbers, only that they rise. */
static bool adopt_if_committed(saved next) {
    size_t found = look();
    next.commit = found ? wp_listing_get(listing, found - 1)->commit : 0;
    if (next.commit <= (count ? list[count - 1].commit : 0)) {
        return false;
    }
    parents[next.commit] = next.parent;
    current = list[count++] = next;
    return true;
}

static void compare(void) {
    assert_int_equal(look(), count);
    assert_int_equal(count_matches("run/*/data-9????.safetensors"), strays);
    for (size_t i = 0; i < count; i++) {
        const wp_checkpoint *found = wp_listing_get(listing, i);
        assert_int_equal(found->commit, list[i].commit);
        assert_int_equal(found->step, list[i].step);
        assert_int_equal(found->damage != NULL, list[i].harm == KNOWN);
        assert_int_equal(found->abandoned, is_abandoned(&list[i]));
        if (!found->damage) {
            assert_int_equal(found->poisoned, list[i].healthy[0] >= 0 || list[i].healthy[1] >= 0);
            assert_int_equal(found->pinned, list[i].pinned);
            assert_int_equal(found->parent_commit, list[i].parent);
            assert_memory_equal(&found->metrics[0].value, &list[i].loss, sizeof(double));
        }
    }
}

static void open_and_compare(void) {
    assert_ok(job_open());
    assert_int_equal(wp_run_step(job.run), current.step);
    assert_true(job_holds(current.version));
    /* A draft of the notes is also their lock, so only the next change of them clears it. */
    assert_int_equal(job_litter(),
                     count_matches("run/*/notes.json.unfinished") + count_matches("run/*.files*"));
}

static wp_status save(const saved *next) {
    while (wp_run_step(job.run) < next->step) {
        assert_ok(job_step());
    }
    job_set(next->version);
    assert_ok(wp_run_metric(job.run, "loss", next->loss, &test_error));
    wp_status status = wp_run_save(job.run, &test_error);
    return status == WP_OK ? wp_run_wait(job.run, &test_error) : status;
}

/* ---- The events ------------------------------------------------------------------------------ */

static void roll_back(void) {
    int64_t step = list[roll(count)].step;
    saved *latest = latest_of(step);
    wp_status status = wp_run_restore(job.run, &step, &test_error);
    assert_fails(status, latest->harm == WHOLE ? WP_OK : WP_CORRUPT, "");
    current = latest->harm == WHOLE ? *latest : current;
    latest->harm = latest->harm == HIDDEN ? SEEN : latest->harm;
    assert_true(job_holds(current.version));
}

static void train(void) {
    expect_resume();
    open_and_compare();
    for (size_t saves = 1 + roll(4); saves > 0; saves--) {
        if (count && roll(5) == 0) {
            roll_back();
        }
        saved next = plan_save((int64_t)roll(4));
        if (roll(10) == 0) {
            assert_int_equal(unlink("run/.waypost.lock"), 0);
        }
        assert_ok(save(&next));
        assert_true(adopt_if_committed(next));
        apply_rules();
        compare();
    }
    assert_ok(job_close());
}

static saved doomed;
static long fatal_call;

static int die_at_fatal_call(disk_call *call) {
    return call->number == fatal_call ? kill(getpid(), SIGKILL) : 0;
}

static void save_and_die(void) {
    open_and_compare();
    disk_set_rule(die_at_fatal_call);
    assert_ok(save(&doomed));
    kill(getpid(), SIGKILL);
}

/* After a save that did not finish. `may_go` says what it was allowed to delete. */
static void follow_disk(bool (*may_go)(const saved *one)) {
    bool stays[MAX_SAVED] = {false};
    bool seen[MAX_SAVED] = {false};
    for (size_t i = 0; i < count; i++) {
        seen[i] = list[i].harm == SEEN;
    }
    change_harm(SEEN, KNOWN);
    for (size_t i = 0; i < count; i++) {
        stays[i] = path_exists(path_of(&list[i]));
        assert_true(stays[i] || (may_go && may_go(&list[i])));
    }
    for (size_t i = 0, listed = 0; i < count; listed += stays[i++]) {
        list[i].harm = seen[i] && !wp_listing_get(listing, listed)->damage ? HIDDEN : list[i].harm;
    }
    keep_only(stays);
}

static bool is_released(const saved *one) {
    return !is_kept(one);
}

/* A killed save may have come any part of its way, but it never removes what the rules keep. */
static void get_killed(void) {
    expect_resume();
    doomed = plan_save((int64_t)roll(3));
    fatal_call = (long)roll(80 + 14 * count);
    assert_int_equal(child_run(save_and_die), 128 + SIGKILL);
    follow_disk(adopt_if_committed(doomed) ? is_released : NULL);
}

/* By the rules, now or with one more checkpoint like the newest. */
static bool may_go_for_room(const saved *one) {
    const saved *newest = latest_up_to(INT64_MAX);
    bool released = is_released(one);
    list[count++] = (saved){.commit = INT32_MAX,
                            .parent = INT32_MAX,
                            .step = doomed.step,
                            .loss = NAN,
                            .healthy = {newest->healthy[0], newest->healthy[1]}};
    released |= is_released(one);
    count--;
    return released && one != newest && one->commit != current.commit;
}

static void fill_the_disk(void) {
    expect_resume();
    open_and_compare();
    doomed = plan_save(1);
    disk_pretend_free_bytes(1);
    assert_fails(save(&doomed), WP_STORAGE, "is free");
    disk_reset();
    assert_ok(job_abandon());
    assert_false(adopt_if_committed(doomed));
    follow_disk(may_go_for_room);
}

static void ask_for_rollback(void) {
    job.options.resume = roll(4) ? WP_RESUME_STEP : WP_RESUME_NEWEST;
    job.options.resume_step = list[roll(count)].step;
}

static void leave_a_stray_file(void) {
    put_text_file(text_of("%s/data-9%04zu.safetensors", path_of(&list[roll(count)]), strays++),
                  "mine");
}

/* A save that went through has left a spare, unless the newest checkpoint is the only one. */
static void rot_the_frozen_file(void) {
    train();
    size_t listed = 0;
    for (size_t i = 0; i < count; i++) {
        listed += list[i].harm != KNOWN;
    }
    if (job.has_frozen && (job.supplies_frozen || listed > 1)) {
        flip_bits(job_data_file(path_of(&list[count - 1]), true), -7, 1);
        train();
    }
}

static void change_rules(void) {
    job.keep.last = 1 + roll(4);
    job.keep.every_steps = roll(2) ? 0 : 4 + (int64_t)roll(8);
    job.keep.best_count = roll(2);
    best.count = 1 + roll(3);
    job.options.blocking = roll(2);
}

static void pin_or_unpin(void) {
    saved *one = &list[roll(count)];
    if (one->harm != KNOWN) {
        one->pinned = !one->pinned;
        assert_ok(wp_checkpoint_pin(path_of(one), one->pinned, &test_error));
    }
}

/* It spares the last whole checkpoint, without which the history would be over. */
static void damage(void) {
    saved *one = &list[roll(2) ? count - 1 : roll(count)];
    size_t whole = 0;
    for (size_t i = 0; i < count; i++) {
        whole += list[i].harm == WHOLE;
    }
    if (one->harm == WHOLE && whole > 1) {
        one->harm = roll(3) ? HIDDEN : KNOWN;
        one->unreadable = one->harm == KNOWN;
        const char *file = one->harm == HIDDEN ? job_data_file(path_of(one), false)
                                               : text_of("%s/manifest.json", path_of(one));
        flip_bits(file, -1 - (off_t)roll(100), 1U << roll(8));
    }
}

static int history = -1;

static void the_run_on_disk_follows_the_model(void **state) {
    (void)state;
    static void (*const events[])(void) = {train,
                                           train,
                                           train,
                                           get_killed,
                                           get_killed,
                                           pin_or_unpin,
                                           damage,
                                           change_rules,
                                           fill_the_disk,
                                           ask_for_rollback,
                                           leave_a_stray_file,
                                           rot_the_frozen_file};
    job.options.every_steps = INT64_MAX;
    job.keep.best = &best;
    for (history = 0; history < HISTORIES; history++) {
        remove_tree("run");
        count = strays = 0;
        job.options.resume = WP_RESUME_NEWEST;
        job.has_frozen = history % 5 == 0;
        job.supplies_frozen = history % 10 == 0;
        wp_random_seed(&dice, (uint64_t)history);
        change_rules();
        train();
        for (int i = 1; i < EVENTS; i++) {
            events[roll(sizeof events / sizeof *events)]();
            compare();
        }
        for (size_t i = 0; i < count; i++) {
            wp_status expected = list[i].harm == WHOLE ? WP_OK : WP_CORRUPT;
            assert_fails(job_verify(path_of(&list[i])), expected, "");
        }
    }
    print_message("%d histories of %d events, with %" PRIi64 " saves.\n", HISTORIES, EVENTS,
                  versions);
}

static int leave(void **state) {
    if (history < HISTORIES) {
        print_error("In the history with seed %d.\n", history);
    }
    wp_listing_free(listing);
    return job_leave(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_run_on_disk_follows_the_model, job_enter_memory, leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
