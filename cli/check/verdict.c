/* What a check found, as text and as JSON. */
#include "check/check.h"

#include "common/frame.h"

#include <inttypes.h>
#include <stdlib.h>

enum { SHOWN_DIFFERENCES = 10 };

static char *describe_state(const check_findings *findings) {
    const check_trial *trial = &findings->trial;
    if (trial->parted_step - trial->equal_step > 1) {
        return cli_format("The runs part after step %" PRId64 " and by step %" PRId64
                          ", but not every time.",
                          trial->equal_step, trial->parted_step);
    }
    return cli_format("The runs first differ at step %" PRId64 "%s.", trial->parted_step,
                      findings->comparison.count == 0 ? ", but not every time" : "");
}

static char *describe(const check_findings *findings) {
    const check_trial *trial = &findings->trial;
    int64_t last_step = check_trial_last_step(&findings->reference);
    switch (trial->outcome) {
    case CHECK_OTHER_STATE:
        return describe_state(findings);
    case CHECK_OTHER_ENDING:
        return cli_format("The runs differ in their last checkpoint, after step %" PRId64 ".",
                          trial->parted_step);
    case CHECK_OTHER_LENGTH:
        if (trial->parted_step > last_step) {
            return cli_format("The job goes on past step %" PRId64 ", where the first run ended.",
                              last_step);
        }
        return cli_format("The job ends at step %" PRId64 ", while the first run went on.",
                          trial->parted_step);
    case CHECK_STARTED_OVER:
        return cli_format("The restarted job took up training at step %" PRId64 " instead.",
                          trial->parted_step);
    default:
        return cli_format("The restarted job failed. %s", trial->crash);
    }
}

static void print_json(const check_session *session, const check_findings *findings) {
    const check_trial *trial = &findings->trial;
    bool exact = trial->outcome == CHECK_AGREED;
    json_t *root = json_object();
    cli_json_add(root, "exact", json_boolean(exact));
    cli_json_add(root, "verdict",
                 json_string(exact           ? "exact"
                             : trial->killed ? "resumes wrongly"
                                             : "not deterministic"));
    cli_json_add(root, "last_step", json_integer(check_trial_last_step(&findings->reference)));
    json_t *kills = cli_json_add(root, "kills", json_array());
    for (size_t i = 0; i < trial->kills_done; i++) {
        cli_json_add(kills, NULL, json_integer(session->kills[i].step));
    }
    json_t *idle = cli_json_add(root, "ignored_generators", json_array());
    for (unsigned i = 0; i < CHECK_GENERATORS; i++) {
        if ((findings->unsteady_generators & 1U << i) != 0) {
            cli_json_add(idle, NULL, json_string(check_generators[i].branch));
        }
    }
    char *finding = exact ? NULL : describe(findings);
    check_cause cause = exact ? (check_cause){0} : check_cause_find(findings);
    cli_comparison evidence = check_evidence(findings);
    cli_json_add(root, "step", exact ? json_null() : json_integer(trial->parted_step));
    cli_json_add(root, "finding", cli_json_text(finding));
    cli_json_add(root, "cause", cli_json_text(cause.name));
    cli_json_add(root, "advice", cli_json_text(cause.advice));
    cli_json_add(root, "differences", cli_comparison_json(&evidence));
    cli_json_print(root);
    free(evidence.items);
    free(cause.advice);
    free(finding);
}

static void print_evidence(const check_findings *findings) {
    static const char *const resumed[] = {"the unbroken run", "the resumed run"};
    static const char *const repeated[] = {"one run", "the other run"};
    cli_comparison evidence = check_evidence(findings);
    cli_table table = {.indent = 2};
    for (size_t i = 0; i < evidence.count && i < SHOWN_DIFFERENCES; i++) {
        cli_difference_add_row(&table, &evidence, i, findings->trial.killed ? resumed : repeated);
    }
    if (evidence.count > 0) {
        cli_newline();
    }
    cli_table_print(&table);
    if (evidence.count > SHOWN_DIFFERENCES) {
        cli_line(CLI_DIM, "  and %zu more", evidence.count - SHOWN_DIFFERENCES);
    }
    free(evidence.items);
}

static void print_failure(const check_session *session, const check_findings *findings) {
    const check_trial *trial = &findings->trial;
    if (trial->killed) {
        cli_line(CLI_BAD, "Not exact: the job is deterministic, but it resumes wrongly.");
    } else {
        cli_line(CLI_BAD, "Not exact: the job is not deterministic, even with no kill.");
    }
    if (trial->kills_done > 0) {
        cli_write(CLI_PLAIN, "It last resumed from step %" PRId64 ". ",
                  session->kills[trial->kills_done - 1].step);
    }
    char *finding = describe(findings);
    cli_lines(CLI_PLAIN, 0, finding);
    free(finding);
    print_evidence(findings);

    check_cause cause = check_cause_find(findings);
    cli_newline();
    cli_line(CLI_BOLD, "Likely cause: %s.", cause.name);
    cli_wrap(cause.advice, 0, 0);
    free(cause.advice);
}

static void print_success(const check_findings *findings) {
    const check_trial *trial = &findings->trial;
    cli_line(CLI_GOOD,
             "Exact: killed %zu time%s, the job is the same bit for bit up to step %" PRId64 ".",
             trial->kills_done, cli_plural(trial->kills_done), check_trial_last_step(trial));
    char *titles = check_generator_list(findings->unsteady_generators, false);
    if (*titles != '\0') {
        cli_line(CLI_DIM, "Left out, as unseeded and of no effect: %s.", titles);
    }
    free(titles);
    if ((findings->unsteady_generators & 1U << CHECK_MEASUREMENTS) != 0) {
        cli_line(CLI_DIM, "Left out, as they never repeat: times and speeds in the state.");
    }
}

cli_exit check_report(const check_session *session, const check_findings *findings) {
    bool exact = findings->trial.outcome == CHECK_AGREED;
    if (cli_has(session->call, "--json")) {
        print_json(session, findings);
        return exact ? CLI_FINE : CLI_FINDING;
    }
    cli_newline();
    if (exact) {
        print_success(findings);
    } else {
        print_failure(session, findings);
    }
    return exact ? CLI_FINE : CLI_FINDING;
}
