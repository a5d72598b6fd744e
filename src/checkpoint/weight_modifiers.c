/* Detects tensors that change what a stored weight means. */
#include "checkpoint/key_words.h"
#include "checkpoint/related_tensors.h"

/* Each predicate gets the rest of a key, after the prefix that it shares with the weight's. */
typedef bool key_predicate(affine_text rest);

/* PEFT's methods, and torch.nn.utils.parametrize. */
static bool is_adapter(affine_text rest)
{
    return affine_has_word(affine_get_first_component(rest),
                           AFFINE_WORDS("lora", "dora", "ia", "hada", "lokr", "oft", "boft", "vera", "vblora", "hra",
                                        "bone", "fourierft", "adapter", "adapters", "parametrizations"));
}

/* Under PEFT's prefix, a parameter replaces the model's: modules_to_save, and trained biases. */
static bool is_any_key(affine_text rest)
{
    (void)rest;
    return true;
}

/* Quantization of the layer's input, its output or the KV cache. A computation in floating point needs none of it. */
static bool is_activation_scale(affine_text rest)
{
    return affine_has_word(
               rest, AFFINE_WORDS("input", "output", "act", "activation", "q", "k", "v", "kv", "prob", "logit")) &&
           !affine_has_word(rest, AFFINE_WORDS("pre", "weight")); /* pre_quant_scale multiplies x */
}

static bool is_modifier(affine_text rest)
{
    static const char *const words[] = {
        "scale",  "scales",  "scaling", "scaler",   "zero",      "zeros", "zp",        "offset",  "shift", "qweight",
        "qzeros", "qdata",   "packed",  "blocks",   "absmax",    "scb",   "idx",       "perm",    "codes", "codebook",
        "lut",    "mask",    "orig",    "g",        "magnitude", "gain",  "codebooks", "alpha",   "delta", "multiplier",
        "quant",  "dequant", "smooth",  "rotation", "hadamard",  "gamma", "wscale",    "wscales", NULL};
    if (is_adapter(rest))
        return true;
    if (is_activation_scale(rest))
        return false;
    const affine_text first_component = affine_get_first_component(rest);
    if (first_component.length == rest.length)
        return affine_has_word(rest, words);
    /* Other submodules are layers of their own. */
    return affine_has_word(first_component, AFFINE_WORDS("quant", "quantizer", "quantization"));
}

/* Anything that is named after the weight modifies it, except the training state. */
static bool is_weight_attribute(affine_text rest)
{
    return !affine_has_word(rest, AFFINE_WORDS("ema", "avg", "momentum", "grad", "step", "bias"));
}

enum { MAX_LISTED_KEYS = 3 };

typedef struct {
    const affine_checkpoint *checkpoint;
    affine_text weight_key;
    const affine_tensor_record *found[MAX_LISTED_KEYS];
    int found_count;
} search_state;

static void add_found(search_state *search, const affine_tensor_record *tensor)
{
    for (int i = 0; i < search->found_count; i++)
        if (search->found[i] == tensor)
            return;
    if (search->found_count < MAX_LISTED_KEYS &&
        affine_text_compare(affine_get_tensor_key(tensor), search->weight_key) != 0)
        search->found[search->found_count++] = tensor;
}

static void search_prefix(search_state *search, const affine_key *prefix, key_predicate *is_match)
{
    affine_prefix_iterator iterator = {search->checkpoint, prefix, 0, 0};
    for (const affine_tensor_record *tensor; (tensor = affine_get_next_tensor(&iterator));)
        if (is_match(affine_get_tail(affine_get_tensor_key(tensor), affine_get_key_length(prefix))))
            add_found(search, tensor);
}

/* Adapters lie in the module, beside it (diffusers), beside the wrapped layer (PEFT, LitGPT), or under PEFT's prefix.
 */
static void search_adapters(search_state *search, affine_text module)
{
    search_prefix(search, AFFINE_KEY(module, AFFINE_TEXT(".")), is_adapter);
    search_prefix(search, AFFINE_KEY(module, AFFINE_TEXT("_lora")), is_weight_attribute);
    search_prefix(search, AFFINE_KEY(AFFINE_TEXT("base_model.model."), module, AFFINE_TEXT(".")), is_any_key);
    const affine_text leaf = affine_get_leaf(module);
    if (affine_text_equals(leaf, "base_layer") || affine_text_equals(leaf, "linear"))
        search_prefix(search, AFFINE_KEY(affine_get_head(module, module.length - leaf.length)), is_adapter);
}

static void search_beside_weight(search_state *search)
{
    affine_text key = search->weight_key;
    affine_word_match match;
    const bool has_word = affine_match_leaf_word(key, affine_weight_words, &match);
    /* One factor of weight_norm, spectral_norm or pruning is not the weight either. */
    if (has_word && (affine_text_equals(match.after, "_v") || affine_text_equals(match.after, "_orig")) &&
        match.word.length > 1)
        key.length -= match.after.length;
    const bool ends_with_word = has_word && key.length == match.before.length + match.word.length;
    key_predicate *is_match = ends_with_word && match.word.length > 1 ? is_weight_attribute : is_modifier;
    search_prefix(search, AFFINE_KEY(key, AFFINE_TEXT(".")), is_match);
    search_prefix(search, AFFINE_KEY(key, AFFINE_TEXT("_")), is_match);
    if (ends_with_word)
        search_prefix(search, AFFINE_KEY(match.before), is_modifier);
    const affine_text module = affine_get_module(key);
    if (affine_text_equals(affine_get_leaf(affine_get_module(module)), "parametrizations"))
        search_prefix(search, AFFINE_KEY(module, AFFINE_TEXT(".")), is_weight_attribute);
    search_adapters(search, module);
}

/* A layer whose weight is stored elsewhere may still have modifiers of its own. */
static void search_under_name(search_state *search, affine_text name)
{
    search_adapters(search, name);
    if (affine_is_under(search->weight_key, name))
        return;
    search_prefix(search, AFFINE_KEY(name, AFFINE_TEXT(".")), is_modifier);
    search_prefix(search, AFFINE_KEY(name, AFFINE_TEXT(".weight.")), is_weight_attribute);
}

/* Completes the search, and reports what it has found. */
static affine_status check_search(search_state search, const char *name)
{
    if (name && name[0] && !affine_text_equals(affine_get_module(search.weight_key), name))
        search_under_name(&search, affine_make_text(name));
    if (search.found_count == 0)
        return AFFINE_OK;
    char keys[MAX_LISTED_KEYS * (sizeof(affine_quoted_text) + 2)] = "", *end = keys;
    for (int i = 0; i < search.found_count; i++)
        end = stpcpy(stpcpy(end, i ? ", " : ""), affine_quote_text(affine_get_tensor_key(search.found[i])).text);
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                       "the layer of %s also depends on %s: merge its adapter, remove its parametrization or "
                       "export it in a supported quantized format",
                       affine_quote_text(search.weight_key).text, keys);
}

affine_status affine_check_weight_modifiers(const affine_checkpoint *checkpoint, const char *name,
                                            const char *weight_key)
{
    search_state search = {.checkpoint = checkpoint, .weight_key = affine_make_text(weight_key)};
    search_beside_weight(&search);
    return check_search(search, name);
}

affine_status affine_check_quantized_weight_modifiers(const affine_checkpoint *checkpoint, const char *name,
                                                      const char *weight_key)
{
    search_state search = {.checkpoint = checkpoint, .weight_key = affine_make_text(weight_key)};
    search_adapters(&search, affine_get_module(search.weight_key));
    return check_search(search, name);
}
