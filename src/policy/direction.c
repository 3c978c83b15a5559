/* Which way a metric improves, as far as its name plainly says. */
#include "waypost.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

static const char high_words[] =
    " acc accuracy accuracies auc aucpr auprc auroc ap aucroc bertscore bleu chrf cider corr "
    "correct"
    " correlation dice em exact f1 fbeta fmeasure fscore hit hits iou jaccard kappa map matthews "
    "mcc"
    " meteor miou mrr ndcg pearson pearsonr precision psnr r2 recall return returns reward rewards"
    " rocauc rouge rougel rougelsum sacrebleu sensitivity sharpe snr spearman spearmanr specificity"
    " ssim success top win winrate bacc f1score likelihood pass testacc trainacc valacc ";

/* "dice_loss" and "top1_error" fall, whatever else they say. */
static const char low_words[] = " cost dist distance drop err error errors gap kl loss mae mse neg"
                                " negative nll penalty regret std ";

static bool is_among(const char *words, const char *word, size_t size) {
    char spaced[32];
    if (size + 3 > sizeof spaced) {
        return false;
    }
    (void)snprintf(spaced, sizeof spaced, " %.*s ", (int)size, word);
    return strcasestr(words, spaced) != NULL;
}

/* A word ends at a sign or at a capital after two small letters, so "mAP" and "mIoU" stay whole. */
static size_t word_size(const unsigned char *word) {
    size_t size = 0;
    while (isalnum(word[size]) && !(size > 1 && isupper(word[size]) && islower(word[size - 1]) &&
                                    islower(word[size - 2]))) {
        size++;
    }
    return size;
}

bool wp_metric_prefers_high(const char *name) {
    bool high = false;
    for (size_t size = 0; name && *name; name += size ? size : 1) {
        size = word_size((const unsigned char *)name);
        size_t stem = size;
        while (stem > 0 && isdigit((unsigned char)name[stem - 1])) {
            stem--;
        }
        if (is_among(low_words, name, stem)) {
            return false;
        }
        high = high || is_among(high_words, name, size) || is_among(high_words, name, stem);
    }
    return high;
}
