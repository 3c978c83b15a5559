/* waypost verify: reads every byte, and checks it. */
#include "common/contents.h"
#include "common/folder.h"

#include <stdio.h>
#include <unistd.h>

struct tally {
    json_t *results;     /* NULL when printing text */
    json_t *passed_over; /* the names of a folder's other files; NULL unless it is one */
    size_t fine;
    size_t damaged;
    size_t unreadable;
};

/* "ok" must not promise more than a format can tell. */
static const char *caveat(unsigned abilities) {
    if (abilities & WP_HAS_CHECKSUMS) {
        return NULL;
    }
    if (abilities & WP_MAY_HAVE_CHECKSUMS) {
        return "Only the zip form of torch.save has checksums, and they can be turned off.";
    }
    return "This format has no checksums, so a changed value would not show.";
}

static void record(struct tally *tally, const char *path, const char *verdict, cli_style style,
                   const char *message) {
    if (tally->results != NULL) {
        json_t *object = cli_json_add(tally->results, NULL, json_object());
        cli_json_add(object, "path", cli_json_text(path));
        cli_json_add(object, "status", cli_json_text(verdict));
        cli_json_add(object, "message", cli_json_text(message));
        return;
    }
    cli_write(style, "%-10s", verdict);
    cli_line(CLI_PLAIN, "  %s", path);
    if (message != NULL) {
        cli_lines(style == CLI_GOOD ? CLI_DIM : CLI_PLAIN, 12, message);
    }
    fflush(stdout);
}

static void record_failure(struct tally *tally, const char *path, const wp_error *error) {
    if (error->status == WP_CORRUPT) {
        tally->damaged++;
        record(tally, path, "damaged", CLI_BAD, error->message);
    } else {
        tally->unreadable++;
        record(tally, path, "unreadable", CLI_WARN, error->message);
    }
}

/* Closes the reader. */
static wp_status verify_reader(struct tally *tally, wp_reader *reader, wp_error *error) {
    const char *path = wp_reader_path(reader);
    wp_status status = wp_reader_verify(reader, cli_progress_begin("Verifying %s", path), error);
    cli_progress_end();
    if (status == WP_OK) {
        tally->fine++;
        record(tally, path, "ok", CLI_GOOD, caveat(wp_reader_abilities(reader)));
    }
    wp_reader_close(reader);
    return status;
}

static void verify_listed(struct tally *tally, const wp_checkpoint *checkpoint) {
    wp_reader *reader = NULL;
    wp_error error;
    wp_status status = wp_reader_open(checkpoint->path, NULL, &reader, &error);
    if (status == WP_OK) {
        status = verify_reader(tally, reader, &error);
    }
    if (status == WP_OK || cli_interruption() != 0) {
        return;
    }
    /* A job that is still training may have pruned it since it was listed. */
    char manifest[4200];
    snprintf(manifest, sizeof manifest, "%s/manifest.json", checkpoint->path);
    if (status == WP_NOT_FOUND && checkpoint->damage == NULL && access(manifest, F_OK) != 0) {
        record(tally, checkpoint->path, "deleted", CLI_DIM, NULL);
    } else {
        record_failure(tally, checkpoint->path, &error);
    }
}

/* One step of a run, or another tool's file. What cannot be opened at all is no result. */
static wp_status verify_one(struct tally *tally, const cli_call *call, wp_error *error) {
    wp_reader *reader = NULL;
    wp_status status = cli_open(call, "PATH", "--step", 0, &reader, error);
    if (status == WP_OK) {
        status = verify_reader(tally, reader, error);
    }
    if (status != WP_CORRUPT) {
        return status;
    }
    record_failure(tally, cli_text(call, "PATH"), error);
    return WP_OK;
}

/* False if the path is not a run or a checkpoint. */
static bool verify_run(struct tally *tally, const char *path) {
    wp_listing *listing = NULL;
    size_t count =
        wp_listing_open(path, NULL, &listing, NULL) == WP_OK ? wp_listing_count(listing) : 0;
    for (size_t i = 0; i < count && cli_interruption() == 0; i++) {
        verify_listed(tally, wp_listing_get(listing, i));
    }
    wp_listing_free(listing);
    return count > 0;
}

static void verify_part(struct tally *tally, const cli_part *part) {
    wp_reader *reader = NULL;
    wp_error error;
    if (part->kind == CLI_PART_OTHER) {
        cli_json_add(tally->passed_over, NULL, cli_json_text(part->name));
    } else if (!verify_run(tally, part->path)) {
        wp_status status = cli_part_open(part, &reader, &error);
        status = status == WP_OK ? verify_reader(tally, reader, &error) : status;
        if (status != WP_OK && cli_interruption() == 0) {
            record_failure(tally, part->path, &error);
        }
    }
}

static wp_status verify_folder(struct tally *tally, const char *path, wp_error *error) {
    cli_folder folder;
    wp_status status = cli_folder_list(path, &folder, error);
    tally->passed_over = folder.count > 0 ? json_array() : NULL;
    for (size_t i = 0; status == WP_OK && i < folder.count && cli_interruption() == 0; i++) {
        verify_part(tally, &folder.parts[i]);
    }
    cli_folder_free(&folder);
    return status;
}

static wp_status verify_all(struct tally *tally, const cli_call *call, wp_error *error) {
    const char *path = cli_text(call, "PATH");
    if (!cli_has(call, "--step")) {
        wp_status status = verify_folder(tally, path, error);
        if (status != WP_OK) {
            return status;
        }
        if (tally->passed_over == NULL) {
            verify_run(tally, path);
        }
    }
    if (cli_interruption() != 0) {
        return wp_error_set(error, WP_CANCELLED, "Interrupted.");
    }
    /* Also when all were pruned meanwhile: the newest is there now, and nothing is never "ok". */
    return tally->fine + tally->damaged + tally->unreadable == 0 ? verify_one(tally, call, error)
                                                                 : WP_OK;
}

static void print_summary(const struct tally *tally) {
    size_t total = tally->fine + tally->damaged + tally->unreadable;
    const char *unit = tally->passed_over != NULL ? "checkpoint files" : "checkpoints";
    cli_names_print("Not checked, as they are no checkpoint files", tally->passed_over);
    if (total < 2) {
        return;
    }
    cli_newline();
    if (tally->fine == total) {
        cli_line(CLI_GOOD, "All %zu %s are intact.", total, unit);
        return;
    }
    cli_write(CLI_BAD, "Of %zu %s, %zu %s damaged", total, unit, tally->damaged,
              tally->damaged == 1 ? "is" : "are");
    if (tally->unreadable > 0) {
        cli_write(CLI_BAD, " and %zu could not be read", tally->unreadable);
    }
    cli_line(CLI_BAD, ".");
}

static cli_exit run(const cli_call *call) {
    struct tally tally = {.results = cli_has(call, "--json") ? json_array() : NULL};
    wp_error error;
    if (verify_all(&tally, call, &error) != WP_OK) {
        json_decref(tally.results);
        json_decref(tally.passed_over);
        return cli_fail(&error);
    }
    cli_exit status = tally.damaged > 0      ? CLI_FINDING
                      : tally.unreadable > 0 ? CLI_FAILED
                                             : CLI_FINE;
    if (tally.results != NULL) {
        json_t *root = json_object();
        cli_json_add(root, "ok", json_boolean(status == CLI_FINE));
        cli_json_add(root, "results", tally.results);
        if (json_array_size(tally.passed_over) > 0) {
            cli_json_add(root, "not_checked", json_incref(tally.passed_over));
        }
        cli_json_print(root);
    } else {
        print_summary(&tally);
    }
    json_decref(tally.passed_over);
    return status;
}

static const cli_parameter parameters[] = {
    {.name = "PATH",
     .type = CLI_PATH,
     .help = "A run or a checkpoint, also at an s3:// URL, or another tool's file."},
    CLI_STEP_OPTION("--step", "Verify only this step of a run."),
    CLI_JSON_OPTION,
    {0}};

const cli_command cli_verify_command = {
    .name = "verify",
    .summary = "Check every byte of a checkpoint, or of all in a run",
    .description = "Reads everything and checks it against its hashes. Another tool's file is "
                   "checked as far as its format allows, and so is every checkpoint file in its "
                   "folder, if that is given. No checkpoint is changed, and a run may "
                   "be verified while it is being written. Its job then heals a damaged file if it "
                   "can, and never links it again.\n"
                   "Exits with 1 if anything is damaged, and with 3 if a file cannot be checked or "
                   "there is nothing to verify.",
    .parameters = parameters,
    .examples =
        (const cli_example[]){{"Check a run after copying it", "waypost verify runs/digits"}, {0}},
    .run = run,
};
