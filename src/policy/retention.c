/* Retention runs after every save, on what earlier passes left. So each rule is written such that
 * removing a checkpoint that it did not choose never changes what it chooses: a rule takes the top
 * few of a fixed ranking, or compares a checkpoint only with the last one that it took. */
#include "policy/retention.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/notes.h"
#include "policy/line.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct verdict {
    wp_checkpoint *checkpoint;
    const wp_checkpoint *replaced_by;
    wp_buffer reason;
} verdict;

/* A checkpoint that the rules may choose: neither damaged nor replaced. */
typedef struct candidate {
    verdict *verdict;
    const wp_checkpoint *checkpoint;
    double loss; /* under the best rule in hand: lower is better, and infinite is no score */
} candidate;

wp_status wp_retention_check(const wp_keep *keep, wp_error *error) {
    if (!keep) {
        return WP_OK;
    }
    if (keep->last > INT64_MAX) {
        return WP_FAIL(error, WP_INVALID, "The number of last checkpoints to keep is negative.");
    }
    if (keep->every_ns < 0) {
        char text[32];
        return WP_FAIL(error, WP_INVALID,
                       "Cannot keep a checkpoint every %s: the interval is negative.",
                       wp_duration_format(keep->every_ns, text));
    }
    if (keep->every_steps < 0) {
        return WP_FAIL(error, WP_INVALID,
                       "Cannot keep a checkpoint every %" PRId64
                       " steps: the interval is negative.",
                       keep->every_steps);
    }
    for (size_t i = 0; i < keep->best_count; i++) {
        if (!keep->best || !keep->best[i].metric || !keep->best[i].metric[0]) {
            return WP_FAIL(error, WP_INVALID,
                           "A rule that keeps the best checkpoints needs a metric's name.");
        }
        if (keep->best[i].count > INT64_MAX) {
            return WP_FAIL(error, WP_INVALID,
                           "The number of best checkpoints to keep by %s is negative.",
                           keep->best[i].metric);
        }
    }
    for (size_t i = 0; i < keep->only_count; i++) {
        if (!keep->only || !keep->only[i] || !keep->only[i][0]) {
            return WP_FAIL(error, WP_INVALID, "keep_only needs the names of entries.");
        }
    }
    return WP_OK;
}

/* One rule at work. The candidates are in commit order, and the rule may sort them. */
typedef struct choice {
    const wp_keep *keep;
    size_t index; /* for a rule that can be given several times */
    candidate *candidates;
    size_t count;
    uint32_t bit;
    const char *words;
} choice;

static wp_buffer *next_phrase(wp_buffer *text) {
    wp_buffer_text(text, text->size ? ", " : "");
    return text;
}

/* Keeps a checkpoint, and returns where more words for the reason go. */
static wp_buffer *grant(verdict *to, uint32_t bit, const char *words) {
    to->checkpoint->keep |= bit;
    wp_buffer_text(next_phrase(&to->reason), words);
    return &to->reason;
}

static wp_buffer *choose(const choice *from, size_t index) {
    return grant(from->candidates[index].verdict, from->bit, from->words);
}

/* ---- The rules ------------------------------------------------------------------------------- */

static bool describe_last(const wp_keep *keep, size_t index, wp_buffer *text) {
    wp_buffer_printf(text, "last %zu", keep->last);
    return keep->last && index == 0;
}

/* The last are kept to resume from, so a trimmed one gets only a place that no whole one takes. */
static void keep_last(const choice *from) {
    size_t left = from->keep->last;
    for (int trimmed = 0; trimmed < 2; trimmed++) {
        for (size_t end = from->count; left > 0 && end > 0; end--) {
            const wp_checkpoint *one = from->candidates[end - 1].checkpoint;
            if ((one->trimmed_to != NULL) == trimmed) {
                choose(from, end - 1);
                left -= !one->pinned;
            }
        }
    }
}

static bool describe_every(const wp_keep *keep, size_t index, wp_buffer *text) {
    char duration[32];
    wp_buffer_printf(text, "every %s", wp_duration_format(keep->every_ns, duration));
    return keep->every_ns && index == 0;
}

/* The distance counts in both directions, or a clock that was once far ahead would switch the rule
 * off. A rollback behind the last survivor starts a period too: the checkpoint may replace an
 * earlier survivor, and has to keep that place after its parent is gone. */
static bool starts_period(const wp_checkpoint *one, const wp_checkpoint *last, int64_t every_ns) {
    uint64_t now = (uint64_t)one->time_ns;
    uint64_t then = (uint64_t)last->time_ns;
    uint64_t distance_ns = one->time_ns >= last->time_ns ? now - then : then - now;
    return distance_ns >= (uint64_t)every_ns || one->step < last->step;
}

static void keep_every(const choice *from) {
    const wp_checkpoint *last = NULL;
    for (size_t i = 0; i < from->count; i++) {
        if (!last || starts_period(from->candidates[i].checkpoint, last, from->keep->every_ns)) {
            last = from->candidates[i].checkpoint;
            choose(from, i);
        }
    }
}

static bool all_finite(const wp_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->metric_count; i++) {
        if (!isfinite(checkpoint->metrics[i].value)) {
            return false;
        }
    }
    return true;
}

static void keep_last_finite(const choice *from) {
    size_t end = from->count;
    while (end > 0 && !all_finite(from->candidates[end - 1].checkpoint)) {
        end--;
    }
    if (end > 0 && end < from->count) {
        wp_buffer_text(choose(from, end - 1), "last with finite metrics");
    }
}

/* Each poison of the newest checkpoint keeps its own, since one that is harmless, such as a mean of
 * nothing, must not hide a later one in the weights. */
static void keep_healthy(const choice *from) {
    const candidate *candidates = from->candidates;
    const wp_checkpoint *newest = candidates[from->count - 1].checkpoint;
    for (size_t i = 0; i < newest->poison_count; i++) {
        const wp_poison *poison = &newest->poisons[i];
        size_t end = from->count;
        while (end > 0 && candidates[end - 1].checkpoint->commit > poison->healthy_commit) {
            end--;
        }
        if (end > 0 && !(candidates[end - 1].checkpoint->keep & from->bit)) {
            wp_buffer_printf(choose(from, end - 1), "last before %s",
                             poison->nan ? "NaN" : "infinity");
        }
    }
}

static bool has_nan_since(const wp_checkpoint *checkpoint, uint64_t commit) {
    for (size_t i = 0; i < checkpoint->poison_count; i++) {
        const wp_poison *poison = &checkpoint->poisons[i];
        if (poison->nan && poison->healthy_commit == commit) {
            return true;
        }
    }
    return false;
}

/* Its score may be from before the update that poisoned it. */
static bool is_newly_poisoned(const wp_checkpoint *checkpoint) {
    return has_nan_since(checkpoint, checkpoint->parent_commit);
}

/* Verdicts lie in commit order. */
static int by_age(const void *left, const void *right) {
    const verdict *a = ((const candidate *)left)->verdict;
    const verdict *b = ((const candidate *)right)->verdict;
    return (a > b) - (a < b);
}

static int by_step_then_newest(const void *left, const void *right) {
    int64_t a = ((const candidate *)left)->checkpoint->step;
    int64_t b = ((const candidate *)right)->checkpoint->step;
    return a != b ? (a > b) - (a < b) : by_age(right, left);
}

static bool describe_every_steps(const wp_keep *keep, size_t index, wp_buffer *text) {
    wp_buffer_printf(text, keep->every_steps == 1 ? "every step" : "every %" PRId64 " steps",
                     keep->every_steps);
    return keep->every_steps && index == 0;
}

/* For each multiple, the first step at or after it. */
static void keep_every_steps(const choice *from) {
    qsort(from->candidates, from->count, sizeof(candidate), by_step_then_newest);
    int64_t served = -1;
    for (size_t i = 0; i < from->count; i++) {
        int64_t step = from->candidates[i].checkpoint->step;
        int64_t multiple = step / from->keep->every_steps;
        if (multiple > served && (multiple > 0 || step == 0)) {
            served = multiple;
            choose(from, i);
        }
    }
}

static double loss_of(const wp_best *best, const wp_checkpoint *checkpoint) {
    const wp_metric *metric =
        wp_metric_find(checkpoint->metrics, checkpoint->metric_count, best->metric);
    if (!metric || !isfinite(metric->value)) {
        return INFINITY;
    }
    return best->highest ? -metric->value : metric->value;
}

/* A score that was passed again counts only for the first checkpoint that has it. */
static bool repeats(const wp_best *best, const wp_checkpoint *one, const wp_checkpoint *earlier) {
    return wp_metric_find(one->repeats, one->repeat_count, best->metric) &&
           loss_of(best, one) == loss_of(best, earlier);
}

static int by_loss_then_oldest(const void *left, const void *right) {
    double a = ((const candidate *)left)->loss;
    double b = ((const candidate *)right)->loss;
    return a != b ? (a > b) - (a < b) : by_age(left, right);
}

static bool describe_best(const wp_keep *keep, size_t index, wp_buffer *text) {
    const wp_best *best = index < keep->best_count ? &keep->best[index] : NULL;
    if (best && best->count > 1) {
        wp_buffer_printf(text, "best %zu by %s", best->count, best->metric);
    } else if (best) {
        wp_buffer_printf(text, "best %s", best->metric);
    }
    return best;
}

static void keep_best(const choice *from) {
    const wp_best *best = &from->keep->best[from->index];
    candidate *candidates = from->candidates;
    for (size_t i = 0; i < from->count; i++) {
        candidates[i].loss = loss_of(best, candidates[i].checkpoint);
    }
    qsort(candidates, from->count, sizeof *candidates, by_loss_then_oldest);
    size_t left = best->count ? best->count : 1;
    for (size_t i = 0; left > 0 && i < from->count && isfinite(candidates[i].loss); i++) {
        if (i > 0 && repeats(best, candidates[i].checkpoint, candidates[i - 1].checkpoint)) {
            continue;
        }
        choose(from, i);
        left -= !candidates[i].checkpoint->pinned && !is_newly_poisoned(candidates[i].checkpoint);
    }
}

/* In the order of their words in a reason. */
static const struct rule {
    uint32_t bit;
    /* Writes the words for the rule, and returns whether `keep` gives it more than `index` times.
     * NULL for a guard, which joins any rule that is given. */
    bool (*describe)(const wp_keep *keep, size_t index, wp_buffer *text);
    void (*apply)(const choice *from);
} RULES[] = {
    {WP_KEEP_LAST, describe_last, keep_last},
    {WP_KEEP_LAST_FINITE, NULL, keep_last_finite},
    {WP_KEEP_HEALTHY, NULL, keep_healthy},
    {WP_KEEP_EVERY, describe_every, keep_every},
    {WP_KEEP_EVERY_STEPS, describe_every_steps, keep_every_steps},
    {WP_KEEP_BEST, describe_best, keep_best},
};

bool wp_keep_has_rule(const wp_keep *keep) {
    wp_buffer unused = {0};
    bool has_rule = false;
    for (const struct rule *rule = RULES; keep && rule < RULES + WP_COUNT(RULES); rule++) {
        has_rule = has_rule || (rule->describe && rule->describe(keep, 0, &unused));
    }
    wp_buffer_free(&unused);
    return has_rule;
}

/* ---- The decision ---------------------------------------------------------------------------- */

/* The index of the checkpoint that `checkpoints[child]` replaces, or `child` for none. */
static size_t find_replaced(wp_checkpoint *const *checkpoints, size_t child) {
    const wp_checkpoint *heir = checkpoints[child];
    if (heir->damage || heir->parent_commit == 0 || is_newly_poisoned(heir)) {
        return child;
    }
    size_t low = 0;
    for (size_t high = child; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (checkpoints[middle]->commit < heir->parent_commit) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    const wp_checkpoint *parent = checkpoints[low];
    /* A pin that came after the child was saved has not passed to it. */
    bool replaces = parent->commit == heir->parent_commit && parent->step == heir->step &&
                    !parent->damage && (heir->pinned || !parent->pinned);
    return replaces ? low : child;
}

static void start_verdicts(wp_checkpoint *const *checkpoints, size_t count, verdict *verdicts) {
    for (size_t i = 0; i < count; i++) {
        checkpoints[i]->keep = 0;
        verdicts[i].checkpoint = checkpoints[i];
        size_t parent = find_replaced(checkpoints, i);
        if (parent != i && checkpoints[parent]->abandoned == checkpoints[i]->abandoned) {
            verdicts[parent].replaced_by = checkpoints[i];
        }
    }
}

static size_t find_candidates(verdict *verdicts, size_t count, bool live, candidate *candidates) {
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        const wp_checkpoint *one = verdicts[i].checkpoint;
        if (!one->damage && !verdicts[i].replaced_by && !(live && one->abandoned)) {
            candidates[found++] = (candidate){&verdicts[i], one, 0};
        }
    }
    return found;
}

/* Of an archived checkpoint only the step is sure, so it fills no other rule's place. A guard
 * keeps one to go back to, which a trimmed one is not. */
static void apply_to_known(const struct rule *rule, choice from) {
    size_t known = 0;
    qsort(from.candidates, from.count, sizeof(candidate), by_age);
    for (size_t i = 0; i < from.count; i++) {
        const candidate one = from.candidates[i];
        if ((!one.checkpoint->archived || rule->bit == WP_KEEP_EVERY_STEPS) &&
            (!one.checkpoint->trimmed_to || rule->describe)) {
            from.candidates[i] = from.candidates[known];
            from.candidates[known++] = one;
        }
    }
    from.count = known;
    if (known) {
        rule->apply(&from);
    }
}

/* Adds the words for each rule that is given to `given`. */
static wp_status apply_rule(const struct rule *rule, choice from, wp_buffer *given,
                            wp_error *error) {
    wp_buffer words = {0};
    for (; rule->describe ? rule->describe(from.keep, from.index, &words) : from.index == 0;
         from.index++) {
        from.words = wp_buffer_string(&words);
        wp_buffer_text(rule->describe ? next_phrase(given) : given, from.words);
        apply_to_known(rule, from);
        wp_buffer_truncate(&words, 0);
    }
    wp_status status = wp_buffer_check(&words, error);
    wp_buffer_free(&words);
    return status;
}

static wp_status apply_rules(const wp_keep *keep, candidate *candidates, size_t count,
                             wp_buffer *given, wp_error *error) {
    if (count == 0) {
        return WP_OK;
    }
    size_t end = count;
    while (end > 0 && candidates[end - 1].checkpoint->trimmed_to) {
        end--;
    }
    grant(candidates[(end ? end : count) - 1].verdict, WP_KEEP_NEWEST, "newest");
    bool has_rule = wp_keep_has_rule(keep);
    for (size_t i = 0; !has_rule && i < count; i++) {
        grant(candidates[i].verdict, WP_KEEP_NO_RULE, "no rule");
    }
    for (const struct rule *rule = RULES; has_rule && rule < RULES + WP_COUNT(RULES); rule++) {
        WP_TRY(apply_rule(rule, (choice){keep, 0, candidates, count, rule->bit, ""}, given, error));
    }
    return wp_buffer_check(given, error);
}

/* The rules choose from the live line. So that a rollback made by mistake costs nothing at once, an
 * abandoned checkpoint that they would have chosen stays until the line is back at its step. */
static wp_status follow_line(const wp_keep *keep, verdict *verdicts, size_t count,
                             candidate *candidates, wp_buffer *given, wp_error *error) {
    size_t all = find_candidates(verdicts, count, false, candidates);
    WP_TRY(apply_rules(keep, candidates, all, given, error));
    size_t live = find_candidates(verdicts, count, true, candidates);
    if (live == all || live == 0) {
        return WP_OK;
    }
    bool has_rule = wp_keep_has_rule(keep);
    for (verdict *one = verdicts; one < verdicts + count; one++) {
        bool was_chosen = one->checkpoint->keep && one->checkpoint->abandoned;
        one->checkpoint->keep = 0;
        wp_buffer_truncate(&one->reason, 0);
        if (was_chosen && !has_rule) {
            grant(one, WP_KEEP_NO_RULE, "no rule");
        } else if (was_chosen && one->checkpoint->step > candidates[live - 1].checkpoint->step) {
            grant(one, WP_KEEP_AHEAD, "ahead of the run");
        }
    }
    wp_buffer_truncate(given, 0);
    return apply_rules(keep, candidates, live, given, error);
}

static wp_status conclude(verdict *one, const char *rules, wp_arena *arena, wp_error *error) {
    wp_checkpoint *checkpoint = one->checkpoint;
    if (checkpoint->pinned && !one->replaced_by) {
        grant(one, WP_KEEP_PINNED, "pinned");
    }
    if (checkpoint->damage) {
        grant(one, WP_KEEP_DAMAGED, "damaged");
    }
    if (checkpoint->archived) {
        grant(one, WP_KEEP_ARCHIVED, "archived");
    } else if (one->replaced_by) {
        wp_buffer_printf(&one->reason, "replaced by commit %" PRIu64 " of the same step",
                         one->replaced_by->commit);
    } else if (!checkpoint->keep && checkpoint->abandoned) {
        wp_buffer_text(&one->reason, "left behind by a rollback");
    } else if (!checkpoint->keep) {
        wp_buffer_printf(&one->reason, "not kept by: %s", rules);
    }
    WP_TRY(wp_buffer_check(&one->reason, error));
    checkpoint->reason = wp_arena_text(arena, wp_buffer_string(&one->reason));
    return checkpoint->reason ? WP_OK : WP_OUT_OF_MEMORY(error);
}

#define TRIMMING_RULES (WP_KEEP_EVERY | WP_KEEP_EVERY_STEPS | WP_KEEP_BEST)

bool wp_keep_can_trim(const wp_keep *keep) {
    return keep->every_ns || keep->every_steps || keep->best_count;
}

bool wp_is_due_for_trimming(const wp_checkpoint *checkpoint) {
    return !checkpoint->trimmed_to &&
           (checkpoint->keep & ~(uint32_t)TRIMMING_RULES) == WP_KEEP_PART;
}

/* Two stay whole, so that a resume has one to fall back to. */
static void choose_to_trim(wp_checkpoint *const *checkpoints, size_t count) {
    size_t whole = 0;
    for (size_t i = count; i-- > 0;) {
        wp_checkpoint *one = checkpoints[i];
        if (!one->keep || one->trimmed_to || one->damage || one->abandoned || one->archived) {
            continue;
        }
        one->keep |= ++whole > 2 && !(one->keep & ~(uint32_t)TRIMMING_RULES) ? WP_KEEP_PART : 0;
    }
}

wp_status wp_retention_decide(const wp_keep *keep, wp_checkpoint *const *checkpoints, size_t count,
                              wp_arena *arena, wp_error *error) {
    WP_TRY(wp_retention_check(keep, error));
    if (count == 0) {
        return WP_OK;
    }
    wp_status status = WP_OK;
    wp_buffer rules = {0};
    verdict *verdicts = calloc(count, sizeof *verdicts);
    candidate *candidates = calloc(count, sizeof *candidates);
    if (!verdicts || !candidates) {
        status = WP_OUT_OF_MEMORY(error);
        goto done;
    }
    WP_CHECK(wp_line_mark(checkpoints, count, 0, error));
    start_verdicts(checkpoints, count, verdicts);
    WP_CHECK(follow_line(keep, verdicts, count, candidates, &rules, error));
    for (size_t i = 0; i < count; i++) {
        WP_CHECK(conclude(&verdicts[i], wp_buffer_string(&rules), arena, error));
    }
    if (keep && keep->only_count) {
        choose_to_trim(checkpoints, count);
    }
done:
    for (size_t i = 0; verdicts && i < count; i++) {
        wp_buffer_free(&verdicts[i].reason);
    }
    free(verdicts);
    free(candidates);
    wp_buffer_free(&rules);
    return status;
}

/* A poison has proved harmless once a later checkpoint with it has earned a finite score. */
static bool is_in_doubt(const wp_best *best, wp_checkpoint *const *checkpoints, size_t index,
                        size_t count) {
    const wp_checkpoint *one = checkpoints[index];
    if (!is_newly_poisoned(one)) {
        return false;
    }
    for (size_t i = index + 1; i < count; i++) {
        const wp_checkpoint *later = checkpoints[i];
        if (!later->abandoned && later->step > one->step &&
            has_nan_since(later, one->parent_commit) && isfinite(loss_of(best, later)) &&
            !repeats(best, later, one)) {
            return false;
        }
    }
    return true;
}

size_t wp_retention_best(const wp_best *best, wp_checkpoint *const *checkpoints, size_t count) {
    size_t winner = count;
    double lowest = INFINITY;
    for (size_t i = 0; best && best->metric && i < count; i++) {
        bool counts = !checkpoints[i]->damage && !checkpoints[i]->abandoned;
        double loss = counts ? loss_of(best, checkpoints[i]) : INFINITY;
        loss = isfinite(loss) && is_in_doubt(best, checkpoints, i, count) ? DBL_MAX : loss;
        /* A tie goes to the older one, unless that is about to be deleted in favour of this one. */
        if (loss < lowest || (loss == lowest && find_replaced(checkpoints, i) == winner)) {
            winner = i;
            lowest = loss;
        }
    }
    return winner;
}

bool wp_retention_is_new_best(const wp_best *best, double score, wp_checkpoint *const *checkpoints,
                              size_t count) {
    double loss = best->highest ? -score : score;
    size_t as_good = 0;
    for (size_t i = 0; i < count; i++) {
        const wp_checkpoint *one = checkpoints[i];
        bool counted = false;
        for (size_t k = 0; one->repeat_count && k < i && !counted; k++) {
            counted = !checkpoints[k]->abandoned && repeats(best, one, checkpoints[k]);
        }
        as_good += !counted && !one->damage && !one->abandoned && !is_newly_poisoned(one) &&
                   loss_of(best, one) <= loss;
    }
    return isfinite(loss) && as_good < (best->count ? best->count : 1);
}
