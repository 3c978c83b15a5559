/* Where a check saves and where it kills. Both follow from steps alone, never from time. */
#include "check/check.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DENSE_STEPS = 24, REFINED_STEPS = 64, FIRST_KILL = 3 };
#define FARTHEST_STEP (INT64_C(1) << 40U)

/* Where `step` is, or where it belongs. */
static size_t place_of(const check_schedule *schedule, int64_t step) {
    size_t at = 0;
    while (at < schedule->count && schedule->steps[at] < step) {
        at++;
    }
    return at;
}

static bool is_scheduled(const check_schedule *schedule, int64_t step) {
    size_t at = place_of(schedule, step);
    return at < schedule->count && schedule->steps[at] == step;
}

static void add_step(check_schedule *schedule, int64_t step) {
    if (!is_scheduled(schedule, step)) {
        size_t at = place_of(schedule, step);
        schedule->steps = cli_resize(schedule->steps, schedule->count + 1, sizeof *schedule->steps);
        memmove(schedule->steps + at + 1, schedule->steps + at,
                (schedule->count++ - at) * sizeof step);
        schedule->steps[at] = step;
    }
}

int64_t check_schedule_limit(const check_session *session) {
    int64_t steps = cli_number(session->call, "--steps", INT64_MAX);
    return steps > FARTHEST_STEP ? INT64_MAX : session->origin + steps;
}

void check_schedule_begin(check_session *session) {
    check_schedule *schedule = &session->schedule;
    schedule->count = 0;
    /* Most faults show one step after a kill, and a pair names that step with no further run. */
    for (int64_t done = 1; done < FARTHEST_STEP; done += done < DENSE_STEPS ? 1 : done / 4) {
        add_step(schedule, session->origin + done);
        add_step(schedule, session->origin + done + 1);
    }
    add_step(schedule, check_schedule_limit(session));
    for (size_t i = 0; i < session->call->count; i++) {
        const cli_value *value = &session->call->values[i];
        if (strcmp(value->name, "--kill-at") == 0 && value->number < INT64_MAX) {
            add_step(schedule, value->number);
            add_step(schedule, value->number + 1);
        }
    }
}

void check_schedule_refine(check_schedule *schedule, int64_t low, int64_t high) {
    int64_t stride = (high - low + REFINED_STEPS - 1) / REFINED_STEPS;
    for (int64_t step = low + 1; step < high; step += stride) {
        add_step(schedule, step);
    }
}

char *check_schedule_text(const check_schedule *schedule) {
    char *text = cli_allocate(schedule->count + 1, 24);
    char *end = text;
    for (size_t i = 0; i < schedule->count; i++) {
        end += sprintf(end, "%s%" PRId64, i > 0 ? "," : "", schedule->steps[i]);
    }
    return text;
}

/* The digests of a reference that could be killed at, and those that are chosen. */
struct choice {
    const check_session *session;
    const check_digest *digests;
    size_t count; /* without the last step's: a job killed there has nothing left to do */
    bool *chosen;
    bool own_steps_only;
};

static bool is_own_step(const struct choice *choice, size_t i) {
    int64_t every_steps = choice->session->every_steps;
    return every_steps > 0 && choice->digests[i].leading &&
           choice->digests[i].step % every_steps == 0;
}

static bool is_possible(const struct choice *choice, size_t i) {
    return choice->digests[i].leading && choice->digests[i].step > choice->session->origin &&
           (!choice->own_steps_only || is_own_step(choice, i));
}

static bool ends_epoch(const struct choice *choice, size_t i) {
    const check_digest *digest = &choice->digests[i];
    return is_possible(choice, i) && digest[1].step <= digest->step + 1 &&
           digest[1].epoch != digest->epoch;
}

/* A save that the job asked for by a call, with a state that no step ended in. */
static bool is_own_call(const struct choice *choice, size_t i) {
    const check_digest *digest = &choice->digests[i];
    if (digest->leading) {
        return digest->step > choice->session->origin && !is_own_step(choice, i) &&
               !is_scheduled(&choice->session->schedule, digest->step);
    }
    return digest[-1].leading && !choice->chosen[i - 1] && digest[-1].state != digest->state;
}

/* Chooses the first digest from `step` on that passes the test, and returns its index. */
static size_t choose(struct choice *choice, int64_t step,
                     bool (*test)(const struct choice *choice, size_t i)) {
    size_t i = 0;
    while (i < choice->count && (choice->digests[i].step < step || !test(choice, i))) {
        i++;
    }
    choice->chosen[i] = true;
    return i;
}

static void choose_by_default(struct choice *choice) {
    const check_session *session = choice->session;
    int64_t length = choice->digests[choice->count].step - session->origin;
    /* A job that saves only every N steps, and on no signal, can never resume anywhere else. */
    choice->own_steps_only = choose(choice, 1, is_own_step) < choice->count && !session->any_step;
    /* Two in a row: one of them is in mid-epoch, and the second resumes from a resumed job. */
    size_t first = choose(choice, session->origin + (length > 4 ? FIRST_KILL : 1), is_possible);
    choose(choice, choice->digests[first].step + 1, is_possible);
    choose(choice, 1, ends_epoch);
    choose(choice, session->origin + length / 2 + 1, is_possible);
    choose(choice, 1, is_own_call);
}

static wp_status choose_as_told(struct choice *choice, wp_error *error) {
    const cli_call *call = choice->session->call;
    for (size_t i = 0; i < call->count; i++) {
        int64_t step = call->values[i].number;
        if (strcmp(call->values[i].name, "--kill-at") != 0) {
            continue;
        }
        size_t chosen = choose(choice, step, is_possible);
        if (chosen == choice->count || choice->digests[chosen].step != step) {
            return wp_error_set(error, WP_INVALID,
                                "--kill-at %" PRId64 " is not between the job's first step, "
                                "%" PRId64 ", and the one before its last, %" PRId64 ".",
                                step, choice->session->origin + 1,
                                choice->digests[choice->count].step - 1);
        }
    }
    return WP_OK;
}

wp_status check_schedule_kills(check_session *session, const check_trial *reference,
                               wp_error *error) {
    struct choice choice = {.session = session, .digests = reference->digests};
    while (choice.digests[choice.count].step < check_trial_last_step(reference)) {
        choice.count++;
    }
    choice.chosen = cli_allocate(choice.count + 1, sizeof *choice.chosen);
    wp_status status = WP_OK;
    if (cli_has(session->call, "--kill-at")) {
        status = choose_as_told(&choice, error);
    } else {
        choose_by_default(&choice);
    }
    session->kills = cli_allocate(choice.count, sizeof *session->kills);
    for (size_t i = 0; i < choice.count; i++) {
        if (choice.chosen[i]) {
            session->kills[session->kill_count++] =
                (check_kill){.step = choice.digests[i].step, .leading = choice.digests[i].leading};
        }
    }
    free(choice.chosen);
    if (status == WP_OK && session->kill_count == 0) {
        return wp_error_set(error, WP_UNSUPPORTED,
                            "The job took fewer than two steps, so there is nowhere to kill it. "
                            "Call advance after each step of training.");
    }
    return status;
}
