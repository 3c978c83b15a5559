/* Guessing from the first differences why two runs part. */
#include "check/check.h"

#include <stdlib.h>
#include <string.h>

#define ONLY_GENERATORS ((1U << CHECK_GENERATORS) - 1)

char *check_generator_list(unsigned generators, bool as_seeding) {
    char *text = cli_format("%s", "");
    generators &= ONLY_GENERATORS;
    for (unsigned i = 0; i < CHECK_GENERATORS; i++) {
        if ((generators & 1U << i) != 0) {
            const char *joint = text[0] == '\0' ? "" : generators >> i == 1 ? " and " : ", ";
            const check_generator *generator = &check_generators[i];
            char *longer =
                cli_format("%s%s%s", text, joint,
                           as_seeding ? generator->seeding : wp_generator_title(generator->branch));
            free(text);
            text = longer;
        }
    }
    return text;
}

/* The generators that the job draws from while it trains. */
static unsigned busy_generators(const check_trial *trial) {
    unsigned busy = 0;
    for (size_t i = 1; i < trial->count; i++) {
        for (unsigned g = 0; g < CHECK_GENERATORS; g++) {
            busy |=
                trial->digests[i].generators[g] != trial->digests[0].generators[g] ? 1U << g : 0;
        }
    }
    return busy;
}

static unsigned guilty_generators(const check_findings *findings) {
    const check_trial *trial = &findings->trial;
    return trial->differing_generators & ONLY_GENERATORS &
           (trial->killed ? trial->compared_generators : busy_generators(&findings->reference));
}

cli_comparison check_evidence(const check_findings *findings) {
    const cli_comparison *all = &findings->comparison;
    cli_comparison evidence = *all;
    evidence.items = cli_allocate(all->count, sizeof *evidence.items);
    evidence.count = 0;
    const check_trial *trial = &findings->trial;
    unsigned guilty = guilty_generators(findings) |
                      (trial->killed ? trial->compared_generators & ~ONLY_GENERATORS : 0);
    /* Values, then generators, then tensors: causes tend to come before their effects. */
    for (int turn = 0; turn < 3; turn++) {
        for (size_t i = 0; i < all->count; i++) {
            int generator = check_generator_of(all->items[i].name, all->items[i].is_tensor);
            bool idle = generator >= 0 && (guilty & 1U << (unsigned)generator) == 0;
            if (!idle && turn == (generator >= 0 ? 1 : all->items[i].is_tensor ? 2 : 0)) {
                evidence.items[evidence.count++] = all->items[i];
            }
        }
    }
    return evidence;
}

static const char *first_named(const cli_comparison *evidence, wp_clue clue) {
    for (size_t i = 0; i < evidence->count; i++) {
        if (wp_clue_of(evidence->items[i].name) == clue) {
            return evidence->items[i].name;
        }
    }
    return NULL;
}

static bool is_rounding(const cli_comparison *evidence) {
    bool small = evidence->count > 0;
    for (size_t i = 0; i < evidence->count; i++) {
        const cli_difference *difference = &evidence->items[i];
        small = small && difference->change == CLI_CHANGED_DATA && difference->distance.numeric &&
                difference->distance.nan_count == 0 &&
                difference->distance.max_absolute < WP_ROUNDING;
    }
    return small;
}

static check_cause cause(const char *name, const char *advice) {
    return (check_cause){name, cli_format("%s", advice)};
}

static check_cause blame_unseeded(unsigned generators, const char *doubt) {
    char *titles = check_generator_list(generators, false);
    char *calls = check_generator_list(generators, true);
    char *advice = cli_format("The job does not seed %s. Call %s before it builds the model.%s",
                              titles, calls, doubt);
    free(titles);
    free(calls);
    return (check_cause){"a generator", advice};
}

static check_cause explain_nondeterminism(const check_findings *findings,
                                          const cli_comparison *evidence) {
    const char *position = first_named(evidence, WP_CLUE_POSITION);
    if (guilty_generators(findings) != 0) {
        return blame_unseeded(guilty_generators(findings), "");
    }
    if (position != NULL) {
        return (check_cause){"data order", cli_format("%s differs from launch to launch. Give the "
                                                      "loader a seed, and sort any list of files.",
                                                      position)};
    }
    if (is_rounding(evidence)) {
        return cause("arithmetic", "The differences are the size of rounding errors, as from "
                                   "kernels that sum in a varying order. In torch, call "
                                   "torch.use_deterministic_algorithms(True).");
    }
    if ((findings->trial.differing_generators & ONLY_GENERATORS) != 0) {
        return blame_unseeded(findings->trial.differing_generators,
                              " Seed any generator of its own too, and leave out values such as "
                              "times with --skip.");
    }
    return cause("a generator", "Seed every generator that the job makes. Failing that, look for "
                                "the clock, the process id or the order of files in a folder.");
}

static check_cause explain_resume(const check_findings *findings, const cli_comparison *evidence) {
    const check_trial *trial = &findings->trial;
    if (trial->outcome == CHECK_STARTED_OVER || trial->outcome == CHECK_CRASHED) {
        return cause("the restart", "The same command must work on a folder that holds "
                                    "checkpoints: open the run with resuming on, and leave its "
                                    "folder as it is.");
    }
    if (trial->outcome == CHECK_OTHER_LENGTH) {
        return cause("data order", "The loop does not go on from where it was. Bound it by the "
                                   "run's step or the loader's epoch, not by a counter from 0.");
    }
    char *titles = check_generator_list(guilty_generators(findings), false);
    wp_cause found;
    wp_cause_find(&(wp_evidence){first_named(evidence, WP_CLUE_POSITION),
                                 first_named(evidence, WP_CLUE_RATE), *titles ? titles : NULL,
                                 findings->reference.digests[0].has_position},
                  &found);
    free(titles);
    return cause(found.name, found.advice);
}

check_cause check_cause_find(const check_findings *findings) {
    cli_comparison evidence = check_evidence(findings);
    check_cause found = findings->trial.killed ? explain_resume(findings, &evidence)
                                               : explain_nondeterminism(findings, &evidence);
    free(evidence.items);
    return found;
}
