# The keys of the model, its adapter and its routers. run.yaml explains the form.

translated:
  actor_rollout_ref.model:
    path: ~/models/deepseek-llm-7b-chat
    tokenizer_path: null
    hf_config_path: null
    trust_remote_code: false
    custom_chat_template: null
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    target_parameters: null
    exclude_modules: null
    lora_adapter_path: null
    lora.rank: 0
    lora.target_modules: [linear_qkv, linear_proj, linear_fc1, linear_fc2]
    lora.exclude_modules: []
    lora.adapter_path: null
    lora.alpha: 32
    lora.freeze_vision_model: true
    mtp.{enable,enable_train}: false
    override_config.moe_config.freeze_moe_router: false
  "{actor_rollout_ref,critic}.model": {override_config.*: null}
  actor_rollout_ref.actor.{megatron,mindspeed}:
    override_mcore_model_config.moe_config.freeze_moe_router: false
    vanilla_mbridge: false
  actor_rollout_ref.actor.{megatron,mindspeed}.override_transformer_config:
    moe_{aux,z}_loss_coeff: 0
    moe_router_{load_balancing_type,bias_update_rate}: null
  # These are held against the model.
  actor_rollout_ref.{actor,ref}.{megatron,mindspeed}.override_transformer_config:
    "{normalization,swiglu,gated_linear_unit,position_embedding_type,rotary_base}": null
    "{qk_layernorm,add_qkv_bias,multi_latent_attention,untie_embeddings_and_output_weights}": null
    "{num_layers,hidden_size,ffn_hidden_size,layernorm_epsilon,norm_epsilon}": null
    "{num_attention_heads,num_query_groups,kv_channels,num_moe_experts,moe_ffn_hidden_size}": null
    "{q_lora_rank,kv_lora_rank,qk_head_dim,qk_pos_emb_head_dim,v_head_dim}": null
    moe_router_{enable_expert_bias,score_function,topk,topk_scaling_factor}: null
    moe_router_{num_groups,group_topk}: null
  $trained.{megatron,mindspeed}: {use_dist_checkpointing: false, dist_checkpointing_path: null}
  actor_rollout_ref.actor: {freeze_vision_tower: false, router_replay.mode: disabled}
  actor_rollout_ref.rollout: {enable_rollout_routing_replay: false}

not_needed:
  they tune verl's training back ends:
    $engine.override_transformer_config: >-
      dsa_{grouped_recompute,indexer_use_sparse_loss} use_{dsa_absorb,ascend_mc2}
      recompute_* attention_backend use_flash_attn use_fused_* use_{ascend,triton}_gdn
      use_naive_l2norm use_distributed_optimizer persist_layer_norm sequence_packing_scheduler
      {apply_rope,apply_dsa_kernel,gradient_accumulation,masked_softmax,moe_permute}_fusion
      {bias_activation,bias_dropout,cross_entropy_loss}_fusion
      {moe_router,moe_permutation,moe_shared_expert}_fusion cross_entropy_fusion_impl
      {attention_softmax_in_fp32,tp_comm_overlap,overlap_moe_expert_parallel_comm,delay_wgrad_compute}
      moe_{layer_recompute,flex_dispatcher_backend,deepep_num_sms} variable_seq_lengths
      moe_{grouped_gemm,router_dtype,token_dispatcher_type,enable_deepep,shared_expert_overlap}
    "{actor_rollout_ref,critic}.model": >-
      use_{shm,liger,fused_kernels} fused_kernel_options.* override_config.{_,}attn_implementation
      lora.{merge,dtype,a2a_experimental,dropout_position} lora.freeze_* mtp.*
      override_config.{model_config.,}use_cache override_config.model_config.{_,}attn_implementation
  the reference does not learn:
    actor_rollout_ref.ref.{megatron,mindspeed}: >-
      override_transformer_config.moe_{aux_loss_coeff,z_loss_coeff,router_bias_update_rate}
      override_transformer_config.moe_router_load_balancing_type
      override_mcore_model_config.moe_config.freeze_moe_router

unsupported:
  baton does not quantize:
    $engine: {qat.enable: [false], qat_implementation: [none]}
    actor_rollout_ref: {"{actor,rollout}.qat.enable": [false], rollout.quantization: []}
  baton replays routing for the policy alone, and keeps no file of it:
    $trained: {router_replay.mode: [disabled], "router_replay.{record,replay}_file": []}
    $engine: {router_replay.mode: [disabled]}
  baton has no loss for a sparse attention's indexer:
    $engine.override_transformer_config: {dsa_indexer_loss_coeff: [0]}
  baton's critic trains its routers as it does its other weights:
    critic.model: {override_config.moe_config.freeze_moe_router: [false]}
    critic.{megatron,mindspeed}: {override_mcore_model_config.moe_config.freeze_moe_router: [false]}
    critic.{megatron,mindspeed}.override_transformer_config:
      moe_{aux,z}_loss_coeff: [0]
      moe_router_bias_update_rate: [0]
      moe_router_load_balancing_type: [none]
  baton has no multi-token prediction:
    critic.model: {mtp.enable: [false]}
  baton trains without dropout:
    $engine.override_transformer_config: {"{hidden,attention}_dropout": [0]}
    "{actor_rollout_ref,critic,reward.reward_model}.model":
      override_config.{model_config.,}{attention_dropout,embd_pdrop,resid_pdrop}: [0]
    actor_rollout_ref.model: {lora.dropout: [0]}
  baton loads a model as it is saved, so save it with this change:
    $engine: {"override_{transformer,mcore_model}_config.*": [], load_checkpoint_path: []}
    "{actor_rollout_ref,critic,reward.reward_model}.model":
      override_config.moe_config.*: []
      external_lib: []
    reward.reward_model.model: {override_config.*: [], override_config.moe_config.freeze_moe_router: [false]}
    data: {tokenizer: []}
  baton's LoRA is a plain one, which starts as peft's does:
    actor_rollout_ref.model:
      lora.type: [lora, canonical_lora]
      lora.lora_A_init_method: [xavier, kaiming]
      lora.lora_B_init_method: [zero]
