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
    lora.rank: 0
    lora.alpha: 32
    lora.freeze_vision_model: true
  actor_rollout_ref.actor.{megatron,mindspeed}.override_transformer_config:
    moe_aux_loss_coeff: 0
    moe_router_load_balancing_type: null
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
      moe_{grouped_gemm,router_dtype,token_dispatcher_type,enable_deepep,shared_expert_overlap}
    "{actor_rollout_ref,critic}.model": >-
      use_{shm,liger,fused_kernels} fused_kernel_options.* override_config.{_,}attn_implementation
      lora.{merge,dtype,a2a_experimental,dropout_position} lora.freeze_* mtp.*

unsupported:
  baton does not quantize:
    $engine: {qat.enable: [false], qat_implementation: [none]}
    actor_rollout_ref: {"{actor,rollout}.qat.enable": [false], rollout.quantization: []}
  baton replays the sampler's routing, for the policy alone:
    $trained: {router_replay.mode: [disabled], "router_replay.{record,replay}_file": []}
    $engine: {router_replay.mode: [disabled]}
  baton has the actor's moe_aux_loss_coeff, and no other loss or bias for a router:
    $engine.override_transformer_config:
      "{moe_aux,moe_z,dsa_indexer}_loss_coeff": [0]
      moe_router_bias_update_rate: [0]
      moe_router_load_balancing_type: [none]
  baton has no multi-token prediction:
    "{actor_rollout_ref,critic}.model": {mtp.enable: [false]}
  baton loads a model as it is saved, so save it with this change:
    $engine: {"override_{transformer,mcore_model}_config.*": [], load_checkpoint_path: []}
    "{actor_rollout_ref,critic,reward.reward_model}.model":
      override_config.*: []
      override_config.{attention_dropout,embd_pdrop,resid_pdrop}: [0]
      override_config.moe_config.freeze_moe_router: [false]
      external_lib: []
    data: {tokenizer: []}
  baton's LoRA is a new, plain adapter on the policy, without dropout; name its layers in target_modules:
    actor_rollout_ref.model:
      "{lora_,lora.}adapter_path": []
      "{lora.,}exclude_modules": [[]]
      lora.type: [lora]
      lora.dropout: [0]
      lora.target_modules: [[linear_qkv, linear_proj, linear_fc1, linear_fc2]]
      lora.lora_A_init_method: [xavier, kaiming]
      lora.lora_B_init_method: [zero]
