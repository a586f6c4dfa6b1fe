# The real bugs. The sweep shows that a release's logits differ. The module and the cause are
# model-labelled, from the difference between that release's source and the installed one's.
#
# run      release, variant, and the attention back end if it is not eager
# modules  any of these is exact. Until 4.45 or so, each attention had its own RoPE table.
# causes   the keys and slips that would be true to name; none if the cause is neither
# is_ours  the installed release is the wrong one, or the config allows both readings
#
# `held_out` has the variants whose name's CRC-32 divides by 3, but for two that were known before.

fit:
  - run: 4.42.4 gemma2/soft_cap sdpa
    mechanism: soft cap dropped
    modules: [model.layers.0.self_attn]
    causes: [attn_logit_softcapping]
  - run: 4.38.1 mistral/window sdpa
    mechanism: window ignored
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.44.2 starcoder2/window
    mechanism: window ignored
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.42.4 qwen2/window
    mechanism: window ignored
    modules: [model.layers.1.self_attn]
    causes: [sliding_window, use_sliding_window, max_window_layers]
  - run: 4.46.3 qwen2/window
    mechanism: window in every layer
    modules: [model.layers.0.self_attn]
    causes: [max_window_layers]
  - run: 4.51.1 qwen3/window sdpa
    mechanism: window in every layer
    modules: [model.layers.0.self_attn]
    causes: [max_window_layers]
  - run: 4.49.0 qwen2/window_off
    mechanism: window that is switched off
    modules: [model.layers.0.self_attn]
    causes: [use_sliding_window, sliding_window, max_window_layers]
  - run: 4.40.2 starcoder2/window
    mechanism: window off by one
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.46.3 gemma2/window
    mechanism: cache rolls too early
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.49.0 cohere2/window
    mechanism: cache rolls too early
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.51.1 gemma3_text
    mechanism: cache rolls too early
    modules: [model.layers.0.self_attn]
    causes: []
  - run: 4.42.1 gemma2
    mechanism: mask lets later tokens in
    modules: [model.layers.1.self_attn]
    causes: [later_tokens, padding, use_bidirectional_attention]
  - run: 4.57.6 doge sdpa
    mechanism: mask lets later tokens in
    modules: [model.layers.0.self_attn]
    causes: [later_tokens]
  - run: 4.46.3 gpt2/unscaled sdpa
    mechanism: scale of the scores
    modules: [transformer.h.0.attn]
    causes: [scale_attn_weights]
  - run: 4.46.3 falcon/alibi
    mechanism: ALiBi added twice
    modules: [transformer.h.0.self_attention]
    causes: []
  - run: 4.42.4 qwen2/yarn
    mechanism: RoPE scaling ignored
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_scaling.rope_type, rope_scaling.type]
  - run: 4.49.0 llama/yarn_mscale
    mechanism: YaRN's gain
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_scaling.mscale, rope_scaling.mscale_all_dim]
  - run: 4.57.6 llama/rope_parameters
    mechanism: RoPE base not read
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_parameters.rope_theta]
  - run: 4.46.3 phi3/partial_rope
    mechanism: partial RoPE ignored
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [partial_rotary_factor]
  - run: 4.57.6 olmo3/window
    mechanism: RoPE base not read
    modules: [model.rotary_emb, model.layers.0.self_attn, model]
    causes: [rope_theta]
    is_ours: true
  - run: 4.38.1 llama
    options: {length: 600, autocast: true}
    mechanism: RoPE angles in 16 bits
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_precision]
  - run: 4.38.1 gemma/gelu
    mechanism: other activation
    modules: [model.layers.0.mlp.act_fn]
    causes: [hidden_act]
    is_ours: true
  - run: 4.44.2 gemma/silu
    mechanism: other activation
    modules: [model.layers.0.mlp.act_fn]
    causes: [hidden_act]
  - run: 4.46.3 mamba2/chunks
    mechanism: state between chunks
    modules: [backbone.layers.0.mixer]
    causes: [chunk_size]
  - run: 4.57.6 zamba2/chunks
    mechanism: state between chunks
    modules: [model.layers.0.mamba]
    causes: [chunk_size]
  - run: 4.51.1 bamba/groups
    mechanism: groups in another order
    modules: [model.layers.0.mamba]
    causes: [groups]
  - run: 4.57.6 bamba/groups
    mechanism: norm not in groups
    modules: [model.layers.0.mamba.norm]
    causes: [one_group]
  - run: 4.40.2 mamba
    mechanism: padding reaches the state
    modules: [backbone.layers.0.mixer]
    causes: [padding]

held_out:
  - run: 4.49.0 llama/yarn
    mechanism: YaRN's original length not read
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_scaling.original_max_position_embeddings]
  - run: 4.51.1 llama/yarn_untruncated
    mechanism: YaRN's range rounded
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_scaling.truncate]
  - run: 4.46.3 mistral/yarn
    mechanism: RoPE scaling ignored
    modules: [model.rotary_emb, model.layers.0.self_attn]
    causes: [rope_scaling.rope_type, rope_scaling.type]
  - run: 4.57.6 deepseek_v2/yarn
    mechanism: YaRN's gain
    modules: [model.layers.0.self_attn]
    causes: [rope_scaling.mscale_all_dim, scaling]
  - run: 4.57.6 olmo3/yarn
    mechanism: RoPE base not read
    modules: [model.rotary_emb, model.layers.0.self_attn, model]
    causes: [rope_theta]
    is_ours: true
  - run: 4.38.1 mixtral/window sdpa
    mechanism: window ignored
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.44.2 mixtral/window
    mechanism: window ignored
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.44.2 phi3/window
    mechanism: window ignored
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.40.2 mixtral/window
    mechanism: window off by one
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.40.2 mistral/window
    mechanism: window off by one
    modules: [model.layers.0.self_attn]
    causes: [sliding_window]
  - run: 4.49.0 gemma2/scalar
    mechanism: cache rolls too early
    modules: [model.layers.0.self_attn]
    causes: []
  - run: 4.38.1 stablelm/parallel
    mechanism: parallel residual ignored
    modules: [model.layers.0]
    causes: [use_parallel_residual]
  - run: 4.46.3 gpt2/layer_scale sdpa
    mechanism: scale of the scores
    modules: [transformer.h.1.attn]
    causes: [scale_attn_by_inverse_layer_idx]
  - run: 4.51.1 mamba2/groups
    mechanism: groups in another order
    modules: [backbone.layers.0.mixer]
    causes: [groups]
  - run: 4.57.6 mamba2/groups
    mechanism: norm not in groups
    modules: [backbone.layers.0.mixer.norm]
    causes: [one_group, n_groups]
  - run: 4.44.2 jamba
    mechanism: padding reaches the state
    modules: [model.layers.0.mamba]
    causes: [padding]
