/* Which way a metric improves, as far as its name plainly says. */
#include "policy/words.h"
#include "waypost.h"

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

bool wp_metric_prefers_high(const char *name) {
    return wp_name_has_word(name, high_words) && !wp_name_has_word(name, low_words);
}
