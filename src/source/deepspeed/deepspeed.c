/* DeepSpeed's folders. Each file is a torch.save that could be read, but ZeRO flattens and divides
 * the tensors by rules that only DeepSpeed knows. */
#include "base/error.h"
#include "source/common/foreign.h"

static wp_status refuse(wp_foreign *source, const char *path, wp_error *error) {
    (void)source;
    return WP_FAIL(error, WP_UNSUPPORTED,
                   "%s is a DeepSpeed checkpoint, which Waypost does not read: its files hold each "
                   "rank's flattened share. Join the weights with the script that DeepSpeed saves "
                   "beside them, `python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT`, and give "
                   "OUTPUT. That leaves out the optimizer's state.",
                   path);
}

const wp_file_format wp_deepspeed_format = {"deepspeed", .read = refuse};
