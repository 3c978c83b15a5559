#include "format/safetensors.h"

#include "base/checked.h"
#include "base/error.h"
#include "format/json.h"
#include "format/tensor.h"

void wp_safetensors_begin(wp_buffer *header, const char *metadata) {
    uint64_t length = 0;
    wp_buffer_add(header, &length, sizeof length);
    wp_buffer_printf(header, "{\"__metadata__\":%s", metadata);
}

void wp_safetensors_add(wp_buffer *header, const char *name, const wp_tensor *tensor,
                        uint64_t offset) {
    const char *dtype = wp_safetensors_dtype_name(tensor->dtype);
    int64_t size = (int64_t)wp_tensor_bytes(tensor);
    int64_t range[] = {(int64_t)offset, (int64_t)offset + size};
    wp_buffer_text(header, ",");
    wp_json_write_string(header, name);
    wp_buffer_text(header, ":{\"dtype\":\"");
    wp_buffer_text(header, dtype ? dtype : "U8");
    wp_buffer_text(header, "\",\"shape\":");
    wp_json_write_dims(header, dtype ? tensor->ndim : 1, dtype ? tensor->shape : &size);
    wp_buffer_text(header, ",\"data_offsets\":");
    wp_json_write_dims(header, 2, range);
    wp_buffer_text(header, "}");
}

wp_status wp_safetensors_end(wp_buffer *header, uint64_t alignment, wp_error *error) {
    wp_buffer_text(header, "}");
    wp_buffer_printf(header, "%*s", (int)(wp_round_up(header->size, alignment) - header->size), "");
    WP_TRY(wp_buffer_check(header, error));
    uint64_t length = header->size - sizeof length;
    if (length > WP_SAFETENSORS_HEADER_LIMIT) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "The tensors' names pass the 100 MB that a safetensors header can hold.");
    }
    memcpy(header->data, &length, sizeof length);
    return WP_OK;
}
