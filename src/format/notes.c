#include "format/notes.h"

#include "base/error.h"
#include "base/table.h"
#include "format/json.h"

wp_status wp_notes_read(const char *text, size_t size, const char *label, wp_arena *arena,
                        wp_notes *out, wp_error *error) {
    size_t body = 0;
    wp_hash seal;
    json_t *root = NULL;
    *out = (wp_notes){0};
    WP_TRY(wp_envelope_open(text, size, label, &body, &seal, error));
    WP_TRY(wp_json_parse(text, size, label, &root, error));
    const char *damage = json_string_value(json_object_get(root, "damage"));
    out->sets_pin = json_is_boolean(json_object_get(root, "pinned"));
    out->pinned = json_is_true(json_object_get(root, "pinned"));
    wp_status status = wp_arena_keep(arena, damage, &out->damage, error);
    if (status == WP_OK) {
        status = wp_json_read_metrics(json_object_get(root, "metrics"), label, arena, &out->metrics,
                                      &out->metric_count, error);
    }
    json_decref(root);
    return status;
}

wp_status wp_notes_write(const wp_notes *notes, wp_buffer *out, wp_error *error) {
    wp_envelope_begin(out);
    if (notes->sets_pin) {
        wp_buffer_text(out, notes->pinned ? "\"pinned\":true," : "\"pinned\":false,");
    }
    if (notes->damage) {
        wp_buffer_text(out, "\"damage\":");
        wp_json_write_string(out, notes->damage);
        wp_buffer_text(out, ",");
    }
    wp_buffer_text(out, "\"metrics\":");
    wp_json_write_metrics(out, notes->metrics, notes->metric_count);
    wp_buffer_text(out, "}\n");
    return wp_envelope_seal(out, error);
}

const wp_metric *wp_metric_find(const wp_metric *metrics, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(metrics[i].name, name) == 0) {
            return &metrics[i];
        }
    }
    return NULL;
}

wp_status wp_metrics_fold(wp_metric *metrics, size_t *count, wp_error *error) {
    wp_status status = WP_OK;
    wp_table places = {0};
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        size_t earlier = WP_ABSENT;
        const char *name = metrics[i].name;
        WP_CHECK(wp_table_add(&places, name, strlen(name), kept, &earlier, error));
        metrics[earlier == WP_ABSENT ? kept++ : earlier] = metrics[i];
    }
    *count = kept;
done:
    wp_table_free(&places);
    return status;
}

wp_status wp_metrics_merge(const wp_metric **metrics, size_t *count, const wp_metric *later,
                           size_t later_count, wp_arena *arena, wp_error *error) {
    if (later_count == 0) {
        return WP_OK;
    }
    wp_metric *merged;
    size_t total = *count + later_count;
    WP_TRY(WP_ALLOCATE(arena, merged, total, error));
    for (size_t i = 0; i < total; i++) {
        merged[i] = i < *count ? (*metrics)[i] : later[i - *count];
    }
    WP_TRY(wp_metrics_fold(merged, &total, error));
    *metrics = merged;
    *count = total;
    return WP_OK;
}

wp_status wp_metrics_check(const wp_metric *metrics, size_t count, wp_error *error) {
    for (size_t i = 0; i < count; i++) {
        const char *name = metrics ? metrics[i].name : NULL;
        if (!name || !*name || !wp_utf8_is_valid(name, strlen(name))) {
            return WP_FAIL(error, WP_INVALID, "A metric needs a name, in UTF-8.");
        }
    }
    return WP_OK;
}

wp_status wp_notes_merge(wp_notes *notes, const wp_notes *change, wp_arena *arena,
                         wp_error *error) {
    if (change->sets_pin) {
        notes->sets_pin = true;
        notes->pinned = change->pinned;
    }
    if (change->damage) {
        notes->damage = *change->damage ? change->damage : NULL;
    }
    return wp_metrics_merge(&notes->metrics, &notes->metric_count, change->metrics,
                            change->metric_count, arena, error);
}

wp_status wp_notes_apply(wp_checkpoint *checkpoint, const wp_notes *notes, wp_arena *arena,
                         wp_error *error) {
    checkpoint->pinned = notes->sets_pin ? notes->pinned : checkpoint->pinned;
    checkpoint->damage = checkpoint->damage ? checkpoint->damage : notes->damage;
    return wp_metrics_merge(&checkpoint->metrics, &checkpoint->metric_count, notes->metrics,
                            notes->metric_count, arena, error);
}
