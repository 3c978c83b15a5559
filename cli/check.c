/* waypost check: whether a user's own job resumes exactly. */
#include "check/check.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALL_GENERATORS = (1U << CHECK_APART) - 1 };

static void tell(const check_session *session, const check_trial *trial) {
    if (cli_has(session->call, "--json")) {
        return;
    }
    cli_write(CLI_PLAIN, "%s", trial->title);
    for (size_t i = 0; i < trial->kills_done; i++) {
        const char *joint = i == 0 ? " after step" : i + 1 < trial->kills_done ? "," : " and";
        cli_write(CLI_PLAIN, "%s%s %" PRId64, joint, i == 0 ? cli_plural(trial->kills_done) : "",
                  session->kills[i].step);
    }
    if (trial->reference == NULL) {
        cli_line(CLI_PLAIN, ": reached step %" PRId64 ".", check_trial_last_step(trial));
    } else {
        cli_line(CLI_PLAIN, ": %s.", trial->outcome == CHECK_AGREED ? "the same" : "different");
    }
    fflush(stdout);
}

static wp_status run_reference(check_session *session, check_trial *reference, wp_error *error) {
    for (int attempt = 0; attempt < 2; attempt++) {
        check_trial_free(reference);
        check_schedule_begin(session);
        *reference =
            (check_trial){.title = "Run 1, unbroken", .stop_step = check_schedule_limit(session)};
        wp_status status = check_trial_run(session, reference, error);
        if (status != WP_OK || reference->outcome != CHECK_MOVED_ORIGIN) {
            return status;
        }
        session->origin = reference->parted_step;
    }
    return wp_error_set(error, WP_UNSUPPORTED,
                        "From an empty folder, the job starts at another step each time.");
}

static wp_status run_against_reference(check_session *session, check_findings *findings,
                                       bool killed, wp_error *error) {
    check_trial *trial = &findings->trial;
    check_trial_free(trial);
    *trial = (check_trial){.title = killed ? "Run 3, killed" : "Run 2, unbroken",
                           .reference = &findings->reference,
                           .killed = killed,
                           .compared_generators =
                               killed ? ALL_GENERATORS & ~findings->unsteady_generators : 0,
                           .stop_step = check_schedule_limit(session)};
    wp_status status = check_trial_run(session, trial, error);
    if (status == WP_OK) {
        tell(session, trial);
    }
    return status;
}

static const char *aside_name(const check_trial *trial) {
    return trial->killed ? "resumed" : "repeated";
}

/* Runs both again with more saves in the stretch where they part. If they now agree, the finding
 * stays as it is and `again` turns false. */
static wp_status narrow(check_session *session, check_trial *trial, bool *again, wp_error *error) {
    check_schedule_refine(&session->schedule, trial->equal_step, trial->parted_step);
    check_trial reference = {.title = "Finding the step", .stop_step = trial->parted_step};
    check_trial closer = {.title = reference.title,
                          .reference = &reference,
                          .killed = trial->killed,
                          .compared_generators = trial->compared_generators,
                          .stop_step = trial->parted_step};
    wp_status status = check_trial_run(session, &reference, error);
    if (status == WP_OK) {
        status = check_trial_run(session, &closer, error);
    }
    *again = status == WP_OK && closer.outcome == CHECK_OTHER_STATE &&
             closer.parted_step - closer.equal_step < trial->parted_step - trial->equal_step;
    if (*again) {
        check_trial wider = *trial;
        *trial = closer;
        trial->reference = wider.reference;
        closer = wider;
        status = job_set_aside(&session->job, aside_name(trial), &trial->checkpoint, error);
    }
    check_trial_free(&reference);
    check_trial_free(&closer);
    return status;
}

/* The reference kept only digests, so it runs once more, to the step at which the two part. */
static wp_status compare_states(check_session *session, check_findings *findings, wp_error *error) {
    const check_trial *trial = &findings->trial;
    check_trial unbroken = {.title = "Finding what differs",
                            .stop_step = trial->outcome == CHECK_OTHER_STATE
                                             ? trial->parted_step
                                             : check_schedule_limit(session)};
    wp_reader *readers[2] = {NULL, NULL};
    wp_status status = check_trial_run(session, &unbroken, error);
    if (status == WP_OK && check_trial_last_step(&unbroken) == trial->parted_step) {
        status = job_set_aside(&session->job, "unbroken", &unbroken.checkpoint, error);
        if (status == WP_OK) {
            status = wp_reader_open(unbroken.checkpoint, NULL, &readers[0], error);
        }
        if (status == WP_OK) {
            status = wp_reader_open(trial->checkpoint, NULL, &readers[1], error);
        }
        if (status == WP_OK) {
            status =
                cli_compare(readers[0], readers[1], session->call, &findings->comparison, error);
        }
    }
    wp_reader_close(readers[0]);
    wp_reader_close(readers[1]);
    check_trial_free(&unbroken);
    return status;
}

static wp_status locate(check_session *session, check_findings *findings, wp_error *error) {
    check_trial *trial = &findings->trial;
    if (trial->outcome != CHECK_OTHER_STATE && trial->outcome != CHECK_OTHER_ENDING) {
        return WP_OK;
    }
    wp_status status = job_set_aside(&session->job, aside_name(trial), &trial->checkpoint, error);
    bool again = trial->outcome == CHECK_OTHER_STATE;
    while (status == WP_OK && again && trial->parted_step - trial->equal_step > 1) {
        status = narrow(session, trial, &again, error);
    }
    return status == WP_OK ? compare_states(session, findings, error) : status;
}

static wp_status investigate(check_session *session, check_findings *findings, wp_error *error) {
    wp_status status = run_reference(session, &findings->reference, error);
    if (status != WP_OK) {
        return status;
    }
    tell(session, &findings->reference);
    if (findings->reference.digests[0].state == 0) {
        return wp_error_set(error, WP_INVALID, "--skip leaves nothing of the state to compare.");
    }
    status = check_schedule_kills(session, &findings->reference, error);
    if (status == WP_OK) {
        status = run_against_reference(session, findings, false, error);
    }
    if (status == WP_OK && findings->trial.outcome == CHECK_AGREED) {
        findings->unsteady_generators = findings->trial.differing_generators;
        status = run_against_reference(session, findings, true, error);
    }
    return status == WP_OK ? locate(session, findings, error) : status;
}

static bool has_placeholder(const cli_call *call) {
    for (size_t i = 0; i < call->count; i++) {
        const cli_value *value = &call->values[i];
        if (strcmp(value->name, "COMMAND") == 0 && strstr(value->text, "{}") != NULL) {
            return true;
        }
    }
    return false;
}

static cli_exit run(const cli_call *call) {
    if (!has_placeholder(call)) {
        return cli_usage(call->command,
                         "The command has no {}. Put {} where it takes the folder of its run:\n"
                         "  waypost check -- python train.py --out {}");
    }
    if (cli_number(call, "--steps", 2) < 2) {
        return cli_usage(call->command, "--steps must be 2 or more, to leave room for a kill.");
    }
    /* A reader that hangs up must not end the check before it has cleaned up. */
    signal(SIGPIPE, SIG_IGN);
    check_session session = {.call = call};
    check_findings findings = {0};
    wp_error error;
    cli_progress_begin("Checking");
    wp_status status = job_create(&session.job, call, &error);
    if (status == WP_OK) {
        status = investigate(&session, &findings, &error);
    }
    cli_exit result = status == WP_OK ? check_report(&session, &findings) : cli_fail(&error);
    job_destroy(&session.job, cli_has(call, "--keep"));
    cli_progress_end();

    cli_comparison_free(&findings.comparison);
    check_trial_free(&findings.reference);
    check_trial_free(&findings.trial);
    free(session.schedule.steps);
    free(session.kills);
    free(session.run_path);
    return result;
}

static const cli_parameter parameters[] = {
    {.name = "COMMAND",
     .type = CLI_PROGRAM,
     .help = "The training command. Each {} in it becomes a temporary folder for its run."},
    {.name = "--steps",
     .type = CLI_COUNT,
     .value = "N",
     .help = "Stop the job after N steps, in place of letting it finish."},
    {.name = "--kill-at",
     .type = CLI_COUNT,
     .value = "STEP",
     .repeats = true,
     .help =
         "Kill after this step, in place of the steps that the check would choose. May repeat."},
    CLI_SKIP_OPTION,
    {.name = "--keep", .type = CLI_SWITCH, .help = "Leave the last runs on disk, and say where."},
    {.name = "--verbose", .type = CLI_SWITCH, .help = "Pass the job's output on to stderr."},
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_check_command = {
    .name = "check",
    .summary = "Prove that a training command resumes exactly",
    .description =
        "Runs a job that uses Waypost twice without a break, to see that it is deterministic, and "
        "then once more, killing and restarting it after several commits. If the runs part, it "
        "names the first step, the tensors and values that differ, and the likely cause.\n"
        "The job works in a temporary folder under TMPDIR, with its mirror off. Exits with 0 if it "
        "is exact, with 1 if it is not, and with 3 if it could not be checked.",
    .parameters = parameters,
    .examples = (const cli_example[]){{"Check the first 200 steps of a job",
                                       "waypost check --steps 200 -- python train.py --out {}"},
                                      {0}},
    .run = run,
};
