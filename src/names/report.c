/* A match in words: the table, and the message for a match that does not fit. */
#include "base/checked.h"
#include "base/error.h"
#include "format/tensor.h"
#include "names/match.h"

#include <stdlib.h>
#include <string.h>

enum { COLUMNS = 4, WIDEST_COLUMN = 64, NAMES_SHOWN = 5, PROPOSAL_BYTES = 1800 };

static const char *const OUTCOMES[] = {[WP_LOADED] = "loaded",
                                       [WP_SKIPPED] = "skipped",
                                       [WP_UNUSED] = "unused",
                                       [WP_MISSING] = "missing",
                                       [WP_MISMATCHED] = "mismatched"};

static void write_type(wp_buffer *out, const char *dtype, int ndim, const int64_t *shape) {
    char text[128];
    wp_name_write(out, dtype);
    wp_buffer_text(out, wp_shape_format(ndim, shape, text));
}

static void write_entry(wp_buffer *out, const wp_entry *entry) {
    if (entry) {
        write_type(out, entry->dtype_name, entry->ndim, entry->shape);
    } else {
        wp_buffer_text(out, "a value");
    }
}

static void write_detail(wp_buffer *out, const wp_move *move) {
    const wp_pair *pair = &move->pair;
    write_entry(out, pair->source ? move->from : move->to);
    if (move->from && (pair->axes || pair->dtype != move->from->dtype)) {
        wp_buffer_text(out, !pair->axes       ? ", cast to "
                            : pair->ndim == 2 ? ", transposed to "
                                              : ", permuted to ");
        write_type(out, wp_dtype_name(pair->dtype), pair->ndim, pair->shape);
    }
    if (pair->outcome == WP_MISMATCHED) {
        wp_buffer_text(out, ", but the target is ");
        write_entry(out, move->to);
    }
    if (pair->tied_to) {
        wp_buffer_text(out, ", tied to ");
        wp_name_write(out, pair->tied_to->target_name);
    }
}

static void write_cell(wp_buffer *out, const wp_move *move, size_t column) {
    static const char *const headings[COLUMNS] = {"result", "checkpoint", "target", "detail"};
    if (!move) {
        wp_buffer_text(out, headings[column]);
    } else if (column == 0) {
        wp_buffer_text(out, OUTCOMES[move->pair.outcome]);
    } else if (column == 1) {
        wp_name_write(out, move->pair.source_name ? move->pair.source_name : "-");
    } else if (column == 2) {
        bool named = move->pair.target || move->by[WP_RENAME];
        wp_name_write(out, named ? move->pair.target_name : "-");
    } else {
        write_detail(out, move);
    }
}

static size_t characters_from(const wp_buffer *text, size_t start) {
    size_t count = 0;
    for (size_t i = start; i < text->size; i++) {
        count += ((uint8_t)text->data[i] & 0xc0U) != 0x80;
    }
    return count;
}

/* Also widens the columns to fit. A NULL move is the heading. */
static void write_row(wp_buffer *out, const wp_move *move, size_t widths[COLUMNS]) {
    wp_buffer_text(out, "\n");
    for (size_t column = 0; column < COLUMNS; column++) {
        size_t start = out->size;
        write_cell(out, move, column);
        size_t width = wp_min(characters_from(out, start), WIDEST_COLUMN);
        widths[column] = wp_max(widths[column], width);
        if (column + 1 < COLUMNS) {
            wp_buffer_printf(out, "%*s", (int)(widths[column] - width + 2), "");
        }
    }
}

static void write_tally(wp_buffer *out, const wp_match *match) {
    for (wp_outcome outcome = 0; outcome < WP_COUNT(OUTCOMES); outcome++) {
        if (outcome == WP_LOADED || match->tally[outcome]) {
            wp_buffer_printf(out, "%s%zu %s", outcome ? ", " : "", match->tally[outcome],
                             OUTCOMES[outcome]);
        }
    }
}

wp_status wp_match_format(const wp_match *match, char **out, wp_error *error) {
    wp_buffer text = {0};
    size_t widths[COLUMNS] = {0};
    /* The first pass only measures. Problems come last, where a terminal still shows them. */
    for (int pass = 0; pass < 2; pass++) {
        wp_buffer_truncate(&text, 0);
        wp_name_write(&text, match->source.label);
        wp_buffer_text(&text, ": ");
        write_tally(&text, match);
        write_row(&text, NULL, widths);
        for (wp_outcome outcome = 0; outcome < WP_COUNT(OUTCOMES); outcome++) {
            for (size_t i = 0; i < match->count; i++) {
                if (match->moves[i].pair.outcome == outcome) {
                    write_row(&text, &match->moves[i], widths);
                }
            }
        }
    }
    *out = text.failed ? NULL : text.data;
    if (!*out) {
        wp_buffer_free(&text);
        return WP_OUT_OF_MEMORY(error);
    }
    return WP_OK;
}

static void write_names(wp_buffer *out, const wp_match *match, wp_outcome outcome,
                        const char *title) {
    size_t shown = 0;
    for (size_t i = 0; i < match->count && shown < NAMES_SHOWN; i++) {
        const wp_move *move = &match->moves[i];
        if (move->pair.outcome != outcome) {
            continue;
        }
        wp_buffer_text(out, !shown++ ? title : outcome == WP_MISMATCHED ? "\n    " : ", ");
        wp_name_write(out, outcome == WP_UNUSED ? move->pair.source_name : move->pair.target_name);
        if (outcome == WP_UNUSED && move->by[WP_RENAME]) {
            wp_buffer_text(out, " (as ");
            wp_name_write(out, move->pair.target_name);
            wp_buffer_text(out, ")");
        } else if (outcome == WP_MISMATCHED) {
            wp_buffer_text(out, " is ");
            write_detail(out, move);
        }
    }
    if (shown < match->tally[outcome]) {
        wp_buffer_printf(out, "%sand %zu more", outcome == WP_MISMATCHED ? "\n    " : " ",
                         match->tally[outcome] - shown);
    }
}

static size_t problem_count(const wp_match *match) {
    return match->tally[WP_UNUSED] + match->tally[WP_MISSING] + match->tally[WP_MISMATCHED];
}

static void write_problems(wp_buffer *out, const wp_match *match) {
    const size_t *tally = match->tally;
    const char *target = match->target.label;
    wp_buffer_printf(out, "Nothing was loaded from %s: ", match->source.label);
    if (tally[WP_LOADED] || tally[WP_MISMATCHED]) {
        wp_buffer_printf(out, "%zu of the %zu names in %s would load.", tally[WP_LOADED],
                         tally[WP_LOADED] + tally[WP_MISSING] + tally[WP_MISMATCHED], target);
    } else if (!tally[WP_UNUSED]) {
        wp_buffer_text(out,
                       tally[WP_SKIPPED] ? "the filters leave no tensor." : "it holds no tensors.");
    } else if (!tally[WP_MISSING]) {
        wp_buffer_printf(out, "%s holds nothing to fill.", target);
    } else if (tally[WP_UNUSED] == 1) {
        wp_buffer_printf(out, "its one name is not in %s.", target);
    } else {
        wp_buffer_printf(out, "none of its %zu names is in %s.", tally[WP_UNUSED], target);
    }
    write_names(out, match, WP_UNUSED, "\n  Unused: ");
    write_names(out, match, WP_MISSING, "\n  Missing: ");
    write_names(out, match, WP_MISMATCHED, "\n  Mismatched:\n    ");
}

static bool has_square_matrix_beside_transposed(const wp_match *match) {
    bool transposed = false;
    bool square = false;
    for (size_t i = 0; i < match->count; i++) {
        const wp_pair *pair = &match->moves[i].pair;
        if (pair->outcome == WP_LOADED && pair->ndim == 2) {
            transposed = transposed || pair->axes;
            square = square || (!pair->axes && pair->shape[0] == pair->shape[1]);
        }
    }
    return transposed && square;
}

static void write_proposal(wp_buffer *out, const char *rules, const wp_match *mended,
                           wp_syntax syntax) {
    bool python = syntax == WP_SYNTAX_PYTHON;
    wp_buffer_text(out, python ? "\nTry " : "\nTry these rules:\n");
    if (strlen(rules) > PROPOSAL_BYTES) {
        const char *cut = memrchr(rules, '\n', PROPOSAL_BYTES);
        wp_buffer_printf(out, "%.*s\n    ...\n%s has all of them.", cut ? (int)(cut - rules) : 0,
                         rules,
                         python ? "The error's report.proposal" : "The output of `waypost match`");
    } else {
        wp_buffer_printf(out, "%s%s", *rules ? rules : "it with no rules", python ? "." : "");
    }
    if (problem_count(mended)) {
        wp_buffer_text(out, python ? "\nWith strict=False, that gives " : "\nThat gives ");
        write_tally(out, mended);
        wp_buffer_text(out, ".");
    }
    if (has_square_matrix_beside_transposed(mended)) {
        wp_buffer_text(out,
                       "\nShapes cannot tell whether the square matrices need transposing too.");
    }
}

static wp_status write_advice(wp_buffer *out, const wp_match *match, wp_syntax syntax,
                              wp_error *error) {
    wp_rules *rules = NULL;
    wp_match mended = {0};
    char *text = NULL;
    wp_status status;
    WP_CHECK(wp_match_propose(match, &rules, error));
    if (rules) {
        WP_CHECK(wp_rules_format(rules, syntax, &text, error));
        WP_CHECK(wp_match_build(&mended, &match->source, &match->target, rules, error));
        write_proposal(out, text, &mended, syntax);
    } else if (match->tally[WP_LOADED] && syntax == WP_SYNTAX_PYTHON) {
        wp_buffer_text(out, "\nPass strict=False to load the rest.");
    }
    status = wp_buffer_check(out, error);
done:
    free(text);
    wp_match_clear(&mended);
    wp_rules_free(rules);
    return status;
}

wp_status wp_match_check(const wp_match *match, bool strict, wp_syntax syntax, wp_error *error) {
    if (match->tally[WP_LOADED] && !(strict && problem_count(match))) {
        return WP_OK;
    }
    wp_buffer text = {0};
    write_problems(&text, match);
    wp_status status = error ? write_advice(&text, match, syntax, error) : WP_OK;
    if (status == WP_OK) {
        status = WP_FAIL(error, WP_MISMATCH, "%s", wp_buffer_string(&text));
    }
    wp_buffer_free(&text);
    return status;
}
