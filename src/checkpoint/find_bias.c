/* Finds a layer's bias. A bias is paired with the weight whose key differs from it only in the word for the parameter,
 * and is then loaded with it. An unpaired bias that may belong to the layer is an error. */
#include "checkpoint/key_words.h"
#include "checkpoint/related_tensors.h"

static const char *const bias_words[] = {"bias", "b", "biases", NULL};

/* Returns the tensor whose key is that of `match` with one of `spellings` in place of the word, or NULL. */
static const affine_tensor_record *find_respelled(const affine_checkpoint *checkpoint, affine_word_match match,
                                                  const char *const *spellings)
{
    const affine_tensor_record *tensor = NULL;
    for (; *spellings && !tensor; spellings++)
        tensor =
            affine_find_model_tensor(checkpoint, AFFINE_KEY(match.before, affine_make_text(*spellings), match.after));
    return tensor;
}

/* Returns the tensor whose key is `stem` followed by one of `suffixes`, or NULL. */
static const affine_tensor_record *find_suffixed(const affine_checkpoint *checkpoint, affine_text stem,
                                                 const char *const *suffixes)
{
    return find_respelled(checkpoint, (affine_word_match){.before = stem}, suffixes);
}

int64_t affine_get_vector_length(const affine_checkpoint_entry *entry)
{
    for (int i = 0; i < entry->rank - 1; i++)
        if (entry->shape[i] != 1)
            return -1;
    return entry->rank > 0 ? entry->shape[entry->rank - 1] : -1;
}

static bool is_unpaired_bias(const affine_checkpoint *checkpoint, const affine_tensor_record *tensor)
{
    /* The weights of quantized, reparametrized and normalization layers too. */
    static const char *const weight_spellings[] = {"weight",   "kernel",      "w",     "W",     "weights",
                                                   "Weight",   "qweight",     "scale", "gamma", "weight_packed",
                                                   "weight_v", "weight_orig", "g",     NULL};
    /* These are added to attention or router scores, or to a state-space model's time step. */
    static const char *const other_uses[] = {"pos",    "position", "relative", "rel",  "correction", "expert",
                                             "masked", "mask",     "dt",       "sink", NULL};
    affine_word_match match;
    const affine_text key = affine_get_tensor_key(tensor);
    const size_t suffix_length = strlen(".weight"); /* Most keys end in it, and are not worth splitting into words. */
    if ((key.length > suffix_length &&
         affine_text_equals(affine_get_tail(key, key.length - suffix_length), ".weight")) ||
        !affine_match_leaf_word(key, bias_words, &match))
        return false;
    const affine_text leaf = affine_get_leaf(key);
    if ((match.word.length == 1 && leaf.length > 1) || find_respelled(checkpoint, match, weight_spellings) ||
        affine_has_word(leaf, other_uses) || affine_text_equals(leaf, "bias_k") || affine_text_equals(leaf, "bias_v"))
        return false;
    return match.before.length == 0 || match.after.length > 0 ||
           !find_suffixed(checkpoint, affine_get_head(key, match.before.length - 1), AFFINE_WORDS("", ".weight"));
}

affine_status affine_collect_unpaired_biases(affine_checkpoint *checkpoint)
{
    const affine_list *lists[] = {&checkpoint->tensors, &checkpoint->unlisted_tensors};
    for (size_t list = 0; list < AFFINE_COUNT(lists); list++)
        for (size_t i = 0; i < lists[list]->count; i++)
            if (is_unpaired_bias(checkpoint, affine_get_tensor(lists[list], i)))
                AFFINE_TRY(affine_append_tensor(&checkpoint->unpaired_biases, affine_get_tensor(lists[list], i)));
    return AFFINE_OK;
}

typedef struct {
    affine_text name; /* empty if the layer has no name */
    affine_text weight_key;
    int64_t in_features, out_features;
    bool is_tied; /* the weight is stored under another layer's name */
} layer_description;

/* Whether `bias`, which may be NULL, is a vector along either dimension of the weight. */
static bool fits_weight(const affine_tensor_record *bias, const layer_description *layer)
{
    const int64_t length = bias ? affine_get_vector_length(&bias->entry) : -1;
    return length == layer->in_features || length == layer->out_features;
}

/* Finds a bias whose key differs from the weight's in any position: bq for wq, biases.0 for weights.0, fc.bias.value
 * for fc.kernel.value (Flax), vars/1 for vars/0 (Keras), intercept_ for coef_ (scikit-learn). Such a match may be an
 * accident, so the shape must confirm it. */
static const affine_tensor_record *find_bias_by_substitution(const affine_checkpoint *checkpoint,
                                                             const layer_description *layer)
{
    static const struct {
        const char *weight, *bias;
    } spellings[] = {{"weights", "biases"}, {"weight", "bias"}, {"kernel", "bias"}, {"coef", "intercept"},
                     {"vars/0", "vars/1"},  {"w", "b"},         {"W", "b"},         {"W", "B"}};
    enum { MAX_SEARCHED_BYTES = 256 }; /* A file may have a key of any length, and each match costs a lookup. */
    const affine_text key = layer->weight_key;
    const size_t first_start = key.length > MAX_SEARCHED_BYTES ? key.length - MAX_SEARCHED_BYTES : 0;
    for (size_t i = 0; i < AFFINE_COUNT(spellings); i++) {
        const affine_text word = affine_make_text(spellings[i].weight);
        for (size_t start = first_start; start < key.length; start++) {
            if (affine_compare_prefix(AFFINE_KEY(word), affine_get_tail(key, start)) != 0)
                continue;
            const affine_word_match match = {affine_get_head(key, start), word,
                                             affine_get_tail(key, start + word.length)};
            const affine_tensor_record *bias = find_respelled(checkpoint, match, AFFINE_WORDS(spellings[i].bias));
            if (fits_weight(bias, layer))
                return bias;
        }
    }
    return NULL;
}

/* Finds qkv_bias for qkv_weight, b_in for W_in, dense/bias:0 for dense/kernel:0, and proj_bias for proj. */
static const affine_tensor_record *find_paired_bias(const affine_checkpoint *checkpoint, const layer_description *layer)
{
    const affine_text key = layer->weight_key;
    affine_word_match match;
    const affine_tensor_record *bias = find_suffixed(checkpoint, key, AFFINE_WORDS("_bias", ".bias"));
    if (bias)
        return bias;
    if (!affine_match_leaf_word(key, affine_weight_words, &match))
        return find_bias_by_substitution(checkpoint, layer);
    if ((bias = find_respelled(checkpoint, match, AFFINE_WORDS("bias", "biases", "Bias"))))
        return bias;
    /* A single letter may stand for anything, so the shape must confirm it. */
    bias = find_respelled(checkpoint, match, AFFINE_WORDS("b", "B"));
    if (fits_weight(bias, layer))
        return bias;
    return affine_get_leaf(key).length == match.word.length
               ? find_suffixed(checkpoint, affine_get_module(key), AFFINE_WORDS("_bias"))
               : NULL;
}

/* Besides equal sizes: attention may fuse the weights of q, k and v but not their biases (BEiT), or the reverse
 * (nn.MultiheadAttention with kdim). */
static bool has_matching_size(const layer_description *layer, const affine_tensor_record *bias)
{
    if (bias->entry.rank == AFFINE_UNKNOWN_RANK)
        return true;
    const int64_t length = affine_get_vector_length(&bias->entry);
    const affine_text leaf = affine_get_leaf(affine_get_tensor_key(bias));
    const char *const *fused_words = AFFINE_WORDS("qkv", "in");
    if (affine_has_word(leaf, fused_words) && length % 3 == 0 && length / 3 == layer->out_features)
        return true;
    if (!affine_text_equals(leaf, "q_bias") && !affine_text_equals(leaf, "k_bias") &&
        !affine_text_equals(leaf, "v_bias"))
        return length == layer->out_features;
    if (affine_has_word(layer->weight_key, fused_words))
        return layer->out_features % 3 == 0 && length == layer->out_features / 3;
    const char *const *projection_words = leaf.data[0] == 'q'   ? AFFINE_WORDS("q", "query", "wq")
                                          : leaf.data[0] == 'k' ? AFFINE_WORDS("k", "key", "wk")
                                                                : AFFINE_WORDS("v", "value", "wv");
    return length == layer->out_features && affine_has_word(layer->weight_key, projection_words);
}

/* Whether the modules differ only in a wrapper's prefix, as fc and module.fc do. */
static bool is_wrapped_module(affine_text wrapped, affine_text module)
{
    return wrapped.length > module.length && wrapped.data[wrapped.length - module.length - 1] == '.' &&
           affine_text_compare(affine_get_tail(wrapped, wrapped.length - module.length), module) == 0;
}

static bool are_siblings(affine_text first_module, affine_text second_module)
{
    const affine_text parent = affine_get_module(first_module);
    return parent.length > 0 && affine_text_compare(parent, affine_get_module(second_module)) == 0;
}

/* Whether the bias lies in a module that contains the layer, as BERT's cls.predictions.bias does for
 * cls.predictions.decoder, in a sibling module, or inside the layer. The bias of an unnamed layer may lie anywhere, and
 * that of a tied layer or an output head in any output head. */
static bool is_in_scope(const layer_description *layer, const affine_tensor_record *bias)
{
    static const char *const head_words[] = {
        "head", "lm",         "mlm",       "cls",     "predictions", "logits",     "vocab",   "decoder", "output",
        "out",  "classifier", "generator", "unembed", "projector",   "projection", "softmax", NULL};
    const affine_text key = affine_get_tensor_key(bias), module = affine_get_module(key);
    if (layer->name.length == 0 || module.length == 0 || affine_is_under(layer->weight_key, module) ||
        affine_is_under(layer->name, module) || affine_is_under(key, layer->name) || are_siblings(module, layer->name))
        return true;
    const bool is_head = layer->is_tied || affine_has_word(affine_get_leaf(layer->name),
                                                           AFFINE_WORDS("head", "decoder", "classifier", "unembed"));
    return is_wrapped_module(module, layer->name) || is_wrapped_module(layer->name, module) ||
           (is_head && affine_has_word(key, head_words));
}

static affine_status fail_ambiguous_bias(const layer_description *layer, const affine_tensor_record *bias)
{
    return AFFINE_FAIL(AFFINE_ERROR_FILE,
                       "%s may be the bias of %s: set bias_key to it, or to \"\" to load the layer without a bias",
                       affine_quote_text(affine_get_tensor_key(bias)).text, affine_quote_text(layer->weight_key).text);
}

affine_status affine_find_bias(const affine_checkpoint *checkpoint, const char *name, affine_text weight_key,
                               int64_t in_features, int64_t out_features, const affine_tensor_record **bias)
{
    layer_description layer = {.weight_key = weight_key, .in_features = in_features, .out_features = out_features};
    if (name) {
        const affine_key key = affine_make_parameter_key(name, "bias");
        if ((*bias = affine_find_model_tensor(checkpoint, &key)))
            return AFFINE_OK;
        layer.name = affine_make_text(name);
        layer.is_tied = name[0] && !affine_is_under(layer.weight_key, layer.name);
    }
    const affine_tensor_record *paired_bias = find_paired_bias(checkpoint, &layer);
    *bias = layer.is_tied ? NULL : paired_bias;
    if (*bias)
        return AFFINE_OK;
    /* Layers that share a weight may or may not share its bias. */
    if (paired_bias && has_matching_size(&layer, paired_bias))
        return fail_ambiguous_bias(&layer, paired_bias);
    const affine_tensor_record *candidate =
        layer.is_tied ? find_suffixed(checkpoint, layer.name, AFFINE_WORDS("_bias")) : NULL;
    for (size_t i = 0; !candidate && i < checkpoint->unpaired_biases.count; i++) {
        const affine_tensor_record *unpaired_bias = affine_get_tensor(&checkpoint->unpaired_biases, i);
        if (is_in_scope(&layer, unpaired_bias) && has_matching_size(&layer, unpaired_bias))
            candidate = unpaired_bias;
    }
    return candidate ? fail_ambiguous_bias(&layer, candidate) : AFFINE_OK;
}
