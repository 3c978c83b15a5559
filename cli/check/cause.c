/* Guessing from the first differences why two runs part. */
#include "check/check.h"

#include <stdlib.h>
#include <string.h>

/* One step of reordered sums moves a weight by less; other data or dropout, by more. */
#define ROUNDING_BELOW 1e-5

char *check_generator_list(unsigned generators, bool as_seeding) {
    char *text = cli_format("%s", "");
    for (unsigned i = 0; i < CHECK_GENERATORS; i++) {
        if ((generators & 1U << i) != 0) {
            const char *joint = text[0] == '\0' ? "" : generators >> i == 1 ? " and " : ", ";
            const check_generator *generator = &check_generators[i];
            char *longer = cli_format("%s%s%s", text, joint,
                                      as_seeding ? generator->seeding : generator->title);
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
    return trial->differing_generators &
           (trial->killed ? trial->compared_generators : busy_generators(&findings->reference));
}

cli_comparison check_evidence(const check_findings *findings) {
    const cli_comparison *all = &findings->comparison;
    cli_comparison evidence = *all;
    evidence.items = cli_allocate(all->count, sizeof *evidence.items);
    evidence.count = 0;
    unsigned guilty = guilty_generators(findings);
    /* Values, then generators, then tensors: causes tend to come before their effects. */
    for (int turn = 0; turn < 3; turn++) {
        for (size_t i = 0; i < all->count; i++) {
            int generator = check_generator_of(all->items[i].name);
            bool idle = generator >= 0 && (guilty & 1U << (unsigned)generator) == 0;
            if (!idle && turn == (generator >= 0 ? 1 : all->items[i].is_tensor ? 2 : 0)) {
                evidence.items[evidence.count++] = all->items[i];
            }
        }
    }
    return evidence;
}

static bool is_learning_rate(const char *name) {
    return cli_name_matches(name, "*/lr") || cli_name_matches(name, "lr") ||
           cli_name_matches(name, "*learning_rate");
}

static const char *first_named(const cli_comparison *evidence, bool (*test)(const char *name)) {
    for (size_t i = 0; i < evidence->count; i++) {
        if (test(evidence->items[i].name)) {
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
                difference->distance.max_absolute < ROUNDING_BELOW;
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
    const char *position = first_named(evidence, check_is_position);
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
    if (findings->trial.differing_generators != 0) {
        return blame_unseeded(findings->trial.differing_generators,
                              " Seed any generator of its own too, and leave out values such as "
                              "times with --skip.");
    }
    return cause("a generator", "Seed every generator that the job makes. Failing that, look for "
                                "the clock, the process id or the order of files in a folder.");
}

static check_cause explain_generator(const check_findings *findings, bool has_position) {
    char *titles = check_generator_list(guilty_generators(findings), false);
    check_cause found = {"a generator", NULL};
    if (has_position) {
        found.advice = cli_format("After a restart, the job draws from %s more or less often than "
                                  "without one. Move such draws, and iter() of a plain DataLoader, "
                                  "to before the run opens, or give them a generator of their own.",
                                  titles);
    } else {
        found.name = "data order";
        found.advice = cli_format("The state holds no position in the data, and a restart draws "
                                  "anew from %s, as a plain DataLoader does when it starts an "
                                  "epoch. Use waypost.torch.DataLoader, and list it in the state.",
                                  titles);
    }
    free(titles);
    return found;
}

static check_cause explain_resume(const check_findings *findings, const cli_comparison *evidence) {
    const check_trial *trial = &findings->trial;
    bool has_position = findings->reference.digests[0].has_position;
    const char *position = first_named(evidence, check_is_position);
    const char *rate = first_named(evidence, is_learning_rate);
    if (trial->outcome == CHECK_STARTED_OVER || trial->outcome == CHECK_CRASHED) {
        return cause("the restart", "The same command must work on a folder that holds "
                                    "checkpoints: open the run with resuming on, and leave its "
                                    "folder as it is.");
    }
    if (trial->outcome == CHECK_OTHER_LENGTH) {
        return cause("data order", "The loop does not go on from where it was. Bound it by the "
                                   "run's step or the loader's epoch, not by a counter from 0.");
    }
    if (position != NULL) {
        return (check_cause){"data order",
                             cli_format("%s is elsewhere after a restart. Let the loop go on from "
                                        "the saved position, and do not set it back.",
                                        position)};
    }
    if (rate != NULL) {
        return (check_cause){"state that is not listed",
                             cli_format("%s follows a schedule that starts over at a restart. List "
                                        "the scheduler in the state.",
                                        rate)};
    }
    if (guilty_generators(findings) != 0) {
        return explain_generator(findings, has_position);
    }
    return (check_cause){
        "state that is not listed",
        cli_format("Something that the job carries from step to step is not "
                   "saved, such as a counter, a running average or a generator of "
                   "its own. Add it to the state.%s",
                   has_position ? "" : " It may also be the position in the data.")};
}

check_cause check_cause_find(const check_findings *findings) {
    cli_comparison evidence = check_evidence(findings);
    check_cause found = findings->trial.killed ? explain_resume(findings, &evidence)
                                               : explain_nondeterminism(findings, &evidence);
    free(evidence.items);
    return found;
}
