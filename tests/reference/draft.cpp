// Has llama.cpp run a draft block, for draft.py. The arguments are the model and the file with the block.
// Reads the number of trials, their noise, the length of a chain, the prompt's length, its tokens, and the starts of
// chains. Writes a line of logits for each start, trial and guess.
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

#include "llama.h"

// A context that gives hidden states, and keeps its rows unrounded.
llama_context* open(const char* path, llama_context* target) {
    llama_model_params weights = llama_model_default_params();
    weights.load_mtp = target;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 512;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (target) settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP, settings.ctx_other = target;
    llama_context* context = llama_init_from_model(llama_model_load_from_file(path, weights), settings);
    if (!context) exit(1);
    llama_set_embeddings_nextn(context, true, target);
    return context;
}

// Runs tokens `from` to `to`, each with its row of `hidden` if there is any.
void run(llama_context* context, const std::vector<int>& tokens, int from, int to, const float* hidden) {
    const size_t width = llama_model_n_embd_out(llama_get_model(context));
    llama_batch_ext* batch = llama_batch_ext_init(context);
    for (int at = from; at < to; at++) {
        const int index = llama_batch_ext_add_token(batch, 0, tokens[at]);
        const llama_pos position[] = {at, at, at, 0};
        llama_batch_ext_set_pos(batch, index, position);
        llama_batch_ext_set_output_logits(batch, index, at + 1 == to);
        if (hidden) llama_batch_ext_set_embd_state(batch, index, {hidden + index * width, 1, width});
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) exit(1);
    llama_batch_ext_free(batch);
}

int main(int, char** paths) {
    llama_log_set([](auto level, auto text, void*) { std::cerr << (level == GGML_LOG_LEVEL_ERROR ? text : ""); }, nullptr);
    llama_backend_init();
    llama_context *model = open(paths[1], nullptr), *block = open(paths[2], model);
    const int width = llama_model_n_embd_out(llama_get_model(model));
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(model)));
    int trials, guesses, length;
    float noise;
    std::cin >> trials >> noise >> guesses >> length;
    std::vector<int> tokens(length);
    for (int& token : tokens) std::cin >> token;

    // The state before each token.
    run(model, tokens, 0, length, nullptr);
    std::vector<float> before(width);
    before.insert(before.end(), llama_get_embeddings_nextn(model), llama_get_embeddings_nextn(model) + length * width);

    std::mt19937 random;
    for (int start; std::cin >> start;) {
        for (int trial = 0; trial < trials; trial++) {
            llama_memory_clear(llama_get_memory(block), true);
            run(block, tokens, 0, start, before.data());
            const float* next = &before[start * width];
            for (int at = start; at < start + guesses; at++) {
                std::vector<float> hidden(next, next + width);
                if (trial) for (float& value : hidden) value *= std::normal_distribution<float>(1, noise)(random);
                run(block, tokens, at, at + 1, hidden.data());
                next = llama_get_embeddings_nextn_ith(block, 0);
                for (int id = 0; id < vocabulary; id++) printf("%.7g ", llama_get_logits_ith(block, 0)[id]);
                puts("");
            }
        }
    }
}
