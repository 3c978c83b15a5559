/* Guessing why a resumed job parts from the unbroken one, from the names of what differs. A run's
 * proof and `waypost check` both ask here. */
#include "base/checked.h"
#include "policy/words.h"
#include "waypost.h"

#include <stdio.h>
#include <string.h>

static const char measurement_words[] =
    " allocated clock cpu dt dur duration elapsed eta flops fps gb gflops gib gpu hfu hour hours"
    " hrs hz ips latency mb mem memory mfu mib millis mins minute minutes ms msec now perf qps"
    " ram reserved rss runtime sec second seconds secs speed sps started tflops throughput time"
    " timer times timestamp timing took tps ts util utilization vram wait wall wallclock walltime"
    " watts wps ";

/* "time_loss" and "speed_error" come from training, whatever else they say. */
static const char outcome_words[] = " acc accuracy err error loss mae mse reward ";

static bool ends_with(const char *name, const char *end) {
    size_t size = strlen(name);
    return size >= strlen(end) && strcasecmp(name + size - strlen(end), end) == 0;
}

static bool has_part(const char *name, const char *part) {
    size_t size = strlen(part);
    for (const char *at = name; (at = strstr(at, part)); at += size) {
        if ((at == name || at[-1] == '/') && (at[size] == '\0' || at[size] == '/')) {
            return true;
        }
    }
    return false;
}

wp_clue wp_clue_of(const char *name) {
    const char *slash = strrchr(name, '/');
    const char *last = slash ? slash + 1 : name;
    if (strcmp(last, "lr") == 0 || strcmp(name, "rate") == 0 || ends_with(name, "learning_rate")) {
        return WP_CLUE_RATE;
    }
    if (!wp_name_has_word(last, outcome_words) &&
        (wp_name_has_word(name, measurement_words) || ends_with(name, "/s") ||
         ends_with(name, "_s") || ends_with(name, "time"))) {
        return WP_CLUE_MEASUREMENT;
    }
    if (has_part(name, "data") || has_part(name, "position") || strstr(name, "loader") ||
        strstr(name, "sampler") || strstr(name, "cursor")) {
        return WP_CLUE_POSITION;
    }
    return wp_name_has_word(name, " prng random rng ") ? WP_CLUE_GENERATOR : WP_CLUE_NONE;
}

const char *wp_generator_title(const char *name) {
    static const char *const titles[][2] = {
        {WP_GENERATORS_KEY "/python", "Python's random"},
        {WP_GENERATORS_KEY "/numpy", "NumPy's global generator"},
        {WP_GENERATORS_KEY "/torch", "torch's global generator"},
        {WP_GENERATORS_KEY "/cuda", "torch's CUDA generator"}};
    for (size_t i = 0; i < WP_COUNT(titles); i++) {
        if (strcmp(name, titles[i][0]) == 0) {
            return titles[i][1];
        }
    }
    return NULL;
}

static void explain(wp_cause *cause, const char *name, const char *before, const char *subject,
                    const char *after) {
    cause->name = name;
    (void)snprintf(cause->advice, sizeof cause->advice, "%s%.200s%s", before, subject, after);
}

void wp_cause_find(const wp_evidence *evidence, wp_cause *cause) {
    static const char unlisted[] = "state that is not listed";
    if (evidence->position) {
        explain(cause, "data order", "", evidence->position,
                " is elsewhere after a restart. Let the loop go on from the saved position, and do "
                "not set it back.");
    } else if (evidence->rate) {
        explain(cause, unlisted, "", evidence->rate,
                " follows a learning rate schedule that starts over at a restart. List the "
                "scheduler in the state.");
    } else if (evidence->generator && evidence->has_position) {
        explain(cause, "a generator", "After a restart, the job draws from ", evidence->generator,
                " more or less often than without one. Move draws that come before the first step, "
                "and iter() of a plain DataLoader, to before the run opens, or give them a "
                "generator of their own.");
    } else if (evidence->generator) {
        explain(cause, "data order",
                "The state holds no position in the data, and a restart draws "
                "anew from ",
                evidence->generator,
                ". If the job fetches a batch ahead, before its first step, keep that batch in the "
                "state and draw the first one before the run opens. If it has a plain DataLoader, "
                "use waypost.torch.DataLoader and list it in the state.");
    } else {
        explain(cause, unlisted,
                "Something that the job carries from step to step is not saved, such as an "
                "optimizer, a counter, a running average or a generator of its own. Add it to the "
                "state.",
                "", evidence->has_position ? "" : " It may also be the position in the data.");
    }
}
