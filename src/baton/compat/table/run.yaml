# What becomes of each of verl's keys. The files of this folder make one table, and this one has
# the keys of the data, the cluster and the run. `{a,b}` stands for both, and a closing `*` for any
# further text. The longest match decides. A row is a prefix and the names below it.

# Other spellings, and what they mean now.
older:
  custom_reward_function.*: reward.custom_reward_function.*
  reward_model.reward_manager: reward.reward_manager.name
  reward_manager.*: reward.reward_manager.*
  reward_model.reward_loop_source: reward.reward_manager.source
  reward_model.reward_loop_module_path: reward.reward_manager.module.path
  reward_model.reward_loop_class_name: reward.reward_manager.module.name
  reward_model.num_workers: reward.num_workers
  reward_model.reward_kwargs.*: reward.reward_kwargs.*
  reward_model.overlong_buffer.*: reward.reward_kwargs.overlong_buffer_cfg.*
  "{reward_model.,}sandbox_fusion.*": reward.sandbox_fusion.*
  reward_model.model.path: reward.reward_model.model_path
  reward_model.*: reward.reward_model.*
  ray_init.*: ray_kwargs.ray_init.*
  actor_rollout_ref.actor.{optim.,}grad_clip: actor_rollout_ref.actor.optim.clip_grad
  critic.{optim.,}grad_clip: critic.optim.clip_grad
  actor_rollout_ref.actor.optim.{warmup_style,lr_decay_style,decay_type}: actor_rollout_ref.actor.optim.lr_scheduler_type
  critic.optim.{warmup_style,lr_decay_style,decay_type}: critic.optim.lr_scheduler_type
  actor_rollout_ref.actor.optim.name: actor_rollout_ref.actor.optim.optimizer
  critic.optim.name: critic.optim.optimizer
  actor_rollout_ref.actor.optim.lr_min: actor_rollout_ref.actor.optim.min_lr
  critic.optim.lr_min: critic.optim.min_lr
  actor_rollout_ref.actor.optim.min_lr_factor: actor_rollout_ref.actor.optim.min_lr_ratio
  critic.optim.min_lr_factor: critic.optim.min_lr_ratio
  actor_rollout_ref.actor.policy_loss.tau_*: actor_rollout_ref.actor.tau_*
  actor_rollout_ref.actor.policy_loss.rollout_correction.*: algorithm.rollout_correction.*
  algorithm.rollout_is*: algorithm.rollout_correction.rollout_is*
  actor_rollout_ref.rollout.multi_turn.max_turns: actor_rollout_ref.rollout.multi_turn.max_assistant_turns
  data.tool_config_path: actor_rollout_ref.rollout.multi_turn.tool_config_path
  data.function_tool_path: actor_rollout_ref.rollout.multi_turn.function_tool_path
  actor_rollout_ref.actor.{megatron,fsdp_config.mixed_precision,torchtitan}.{dtype,param_dtype}: actor_rollout_ref.actor.fsdp_config.dtype
  actor_rollout_ref.actor.{megatron,veomni,torchtitan,engine}.param_offload: actor_rollout_ref.actor.fsdp_config.param_offload
  actor_rollout_ref.actor.{megatron,veomni,torchtitan,engine}.optimizer_offload: actor_rollout_ref.actor.fsdp_config.optimizer_offload
  actor_rollout_ref.actor.{megatron,mindspeed,veomni}.router_replay.mode: actor_rollout_ref.actor.router_replay.mode
  trainer.seed: data.seed
  # verl's SFT trainer has no actor_rollout_ref.
  model.*: actor_rollout_ref.model.*
  optim.*: actor_rollout_ref.actor.optim.*
  engine.*: actor_rollout_ref.actor.megatron.*
  checkpoint.*: actor_rollout_ref.actor.checkpoint.*
  trainer.max_ckpt_to_keep: trainer.max_actor_ckpt_to_keep

# Each with verl's default.
translated:
  "": {model_engine: dp, optim: null, baton.*: null}
  "{actor_rollout_ref.actor,critic}": {shuffle: false}
  data:
    train_files: ~/data/rlhf/gsm8k/train.parquet
    val_files: ~/data/rlhf/gsm8k/test.parquet
    "{train,val}_max_samples": -1
    custom_cls.{path,name}: null
    reward_fn_key: data_source
    prompt_key: prompt
    max_prompt_length: 512
    max_response_length: 512
    train_batch_size: 1024
    gen_batch_size: null
    shuffle: true
    seed: null
    filter_overlong_prompts: false
    trust_remote_code: false
    apply_chat_template_kwargs.*: null
    messages_key: messages
    max_length: 1024
    image_key: images
    mm_processor_kwargs.*: null
    video_key: videos
    audio_key: audios
  actor_rollout_ref.actor:
    fsdp_config.dtype: bfloat16
    fsdp_config.{param,optimizer}_offload: false
    ulysses_sequence_parallel_size: 1
  "actor_rollout_ref.actor.{fsdp_config,megatron,mindspeed,veomni,torchtitan,engine}":
    "{tensor,pipeline,expert}_model_parallel_size": 1
    "{ulysses_sequence,ulysses,tensor,pipeline,context,expert}_parallel_size": 1
    "{tp,pp,cp,ep}{,_size}": 1
    fsdp_size: -1
  actor_rollout_ref.rollout:
    name: null
    n: 1
    temperature: 1.0
    top_p: 1.0
    top_k: -1
    "{prompt,response}_length": null  # as in data
    max_model_len: null
    tensor_model_parallel_size: 2
    engine_kwargs.{vllm,sglang,trtllm}.*: null
    val_kwargs.n: 1
    val_kwargs.temperature: 0
    val_kwargs.top_p: 1.0
    val_kwargs.top_k: -1
    agent.default_agent_loop: single_turn_agent
    multi_turn.enable: false
    multi_turn.{tool_config,function_tool}_path: null
    multi_turn.max_{assistant,user}_turns: null
    multi_turn.max_parallel_calls: 1
    multi_turn.max_tool_response_length: 256
    multi_turn.tool_response_truncate_side: middle
    multi_turn.format: hermes
  reward:
    custom_reward_function.path: null
    custom_reward_function.name: compute_score
    custom_reward_function.reward_kwargs.*: null
    reward_manager.name: naive
    reward_kwargs.*: null
    reward_kwargs.max_resp_len: null
    reward_kwargs.overlong_buffer_cfg.enable: false
    reward_kwargs.overlong_buffer_cfg.{len,penalty_factor}: null
    timeout: 300
    reward_model.enable: false
    reward_model.model_path: null
    reward_model.model.trust_remote_code: false
  trainer:
    total_epochs: 30
    total_training_steps: null
    nnodes: 1
    n_gpus_per_node: 8
    save_freq: -1
    test_freq: -1
    val_before_train: true
    val_only: false
    critic_warmup: 0
    resume_mode: auto
    resume_from_path: null
    max_actor_ckpt_to_keep: null
    default_local_dir: checkpoints/${trainer.project_name}/${trainer.experiment_name}
    project_name: verl_examples
    experiment_name: gsm8k
    logger: [console, wandb]
    log_val_generations: 0
  ray_kwargs.ray_init: {address: null, runtime_env.env_vars.*: null}

# Where the SFT trainer's defaults differ.
sft_defaults:
  data.train_files: ~/data/gsm8k/train.parquet
  data.val_files: null
  data.train_batch_size: 256
  data.seed: 1
  actor_rollout_ref.actor.optim.lr: 1e-3
  trainer.project_name: gsm8k-sft
  trainer.experiment_name: test
  trainer.total_epochs: 4
  trainer.n_gpus_per_node: 1

# By reason. `$trained` is the actor, the reference and the critic, and `$engine` is any of their
# sections for a training back end. keys.py spells both out.
not_needed:
  the critic and the reference take the actor's layout:
    $trained: ulysses_sequence_parallel_size
    $engine: >-
      {tensor,pipeline,expert}_model_parallel_size {tp,pp,cp,ep}{,_size} fsdp_size
      {ulysses_sequence,ulysses,tensor,pipeline,context,expert}_parallel_size
  baton's layout is a tensor, a sequence and an expert size, with FSDP2 over the rest:
    $engine: >-
      virtual_pipeline_model_parallel_size vpp etp expert_tensor_parallel_size sequence_parallel
      dynamic_context_parallel max_seqlen_per_dp_cp_rank data_parallel_{,replicate_,shard_}size
    $engine.override_transformer_config: >-
      sequence_parallel context_parallel_{algo,size} cp_partition_mode max_seqlen_per_dp_cp_rank
      num_layers_in_{first,last}_pipeline_stage account_for_{loss,embedding}_in_pipeline_split
      pipeline_model_parallel_layout deallocate_pipeline_outputs
  baton packs tokens and sizes micro-batches from free memory:
    $trained: >-
      {ppo,ppo_infer,log_prob,forward}_{micro_batch_size,micro_batch_size_per_gpu,max_token_len_per_gpu}
      {log_prob_,}use_dynamic_bsz pad_to_length use_remove_padding use_prefix_grouper
      entropy_{checkpointing,from_logits_with_chunking,from_logits_chunk_size}
    $engine: >-
      pad_to_length{,_bucket} pad_bshd_to_minibatch_max use_remove_padding max_seq_len
      entropy_{checkpointing,from_logits_with_chunking,from_logits_chunk_size}
    actor_rollout_ref.rollout: log_prob_{micro_batch_size,micro_batch_size_per_gpu,max_token_len_per_gpu,use_dynamic_bsz}
    "{actor_rollout_ref,critic}.model": >-
      use_remove_padding enable_gradient_checkpointing gradient_checkpointing_kwargs.*
      enable_activation_offload tiled_mlp.*
    data: micro_batch_size{,_per_gpu} max_token_len_per_gpu use_dynamic_bsz pad_mode balance_dp_token val_batch_size
    trainer: balance_batch
  they tune verl's training back ends:
    "": actor_rollout_ref.{actor,ref} critic data engine model
    $trained: >-
      strategy model_engine use_torch_compile use_fused_kernels rollout_n nccl_timeout
      calculate_{entropy,sum_pi_squared} use_rollout_log_probs
    $engine: >-
      strategy {param,optimizer,grad,cpu}_offload offload_policy enable_fsdp_offload wrap_policy.*
      reshard_after_forward forward_{prefetch,only} use_orig_params model_dtype dtype
      mixed_precision mixed_precision.* use_torch_compile use_no_sync_for_gradient_accumulation
      turbo_config.* use_distributed_optimizer {use,vanilla}_mbridge use_megatron_fsdp
      dist_ckpt_optim_fully_reshardable dist_checkpointing_prefix
      distrib_optim_fully_reshardable_mem_efficient override_ddp_config.* init_device
      enable_{full_shard,reentrant,async_activation_offload} ckpt_manager force_use_huggingface
      activation_{offload_modules,offload_host_cache_limit_gb,checkpoint,checkpointing}
      basic_modules attn_type spmd_backend attention_backend_override impl_cfg.* backend_config.*
      distributed_strategy router_replay.{record,replay}_file qat.*
      {attn,moe,cross_entropy_loss,rms_norm,rms_norm_gated,swiglu_mlp,rotary_pos_emb}_implementation
      {causal_conv1d,chunk_gated_delta_rule,load_balancing_loss,dsa_indexer,dsa_attention,mhc}_implementation
    "{actor_rollout_ref.actor,critic}.optim": >-
      total_training_steps use_checkpoint_opt_param_scheduler
      use_precision_aware_optimizer {main_grads,exp_avg,exp_avg_sq,master_weight}_dtype
      master_weights store_param_remainders use_layer_wise_* muon_* lr_wsd_*
      override_optimizer_config.{optimizer_cpu_offload,optimizer_offload_fraction,offload_fraction}
      override_optimizer_config.{overlap_cpu_optimizer_d2h_h2d,use_precision_aware_optimizer,foreach,fused}
    actor_rollout_ref: nccl_timeout actor.qat.* ref.optim.*
    critic: kl_ctrl.* model.{lora_alpha,target_modules,exclude_modules,lora.*}
  baton sets up the samplers and their cache; engine_kwargs still reach the engine:
    actor_rollout_ref.rollout: >-
      mode gpu_memory_utilization enforce_eager cudagraph_capture_sizes free_cache_engine
      {data,expert,pipeline_model,moe_tensor}_parallel_size max_num_{batched_tokens,seqs}
      enable_{chunked_prefill,prefix_caching,sleep_mode} scheduling_policy load_format
      layered_summon disable_log_stats multi_stage_wake_up skip_tokenizer_init calculate_log_probs
      router_config_path layer_name_map.* disaggregation.* mtp mtp.* qat qat.*
      checkpoint_engine.* update_weights_bucket_megabytes n_gpus_per_node agent.num_workers
      quantization_config_file val_kwargs.do_sample skip_dump_dir
      engine_kwargs.vllm.{swap_space,disable_mm_preprocessor_cache}
      multi_turn.{use_inference_chat_template,tokenization_sanity_check_mode}
  baton starts and places its own workers, in the environment that it or Ray was started in:
    trainer: >-
      device use_v1 use_legacy_worker_impl ray_wait_register_center_timeout esi_redundant_time v1.*
    "": ray_kwargs.* transfer_queue.* hydra.* hydra/*
    data: use_shm {dataloader_,}num_workers filter_overlong_prompts_workers
    algorithm: filter_groups.max_inflight_gen_batches pf_ppo.*
    reward: num_workers reward_manager.module.name sandbox_fusion.{max_concurrent,memory_limit_mb}
    reward.reward_model: >-
      enable_resource_pool n_gpus_per_node nnodes rollout.* strategy megatron.* nccl_timeout
      model.{fsdp_config.*,input_tokenizer,use_shm,use_remove_padding,use_fused_kernels}
      micro_batch_size{,_per_gpu} use_dynamic_bsz forward_max_token_len_per_gpu
      launch_reward_fn_async ulysses_sequence_parallel_size use_reward_loop profiler.*
  all randomness follows data.seed, and mini-batches are whole groups in the data's order:
    $trained: data_loader_seed
    actor_rollout_ref.ref: shuffle
    $engine: seed full_determinism
    actor_rollout_ref.rollout: seed full_determinism
    data: validation_shuffle
  baton reads rows as they are, and never cuts one short:
    data: >-
      truncation return_{raw_chat,raw_input_ids,full_prompt,multi_modal_inputs}
      sampler.class_name datagen.name ignore_input_ids_mismatch
  baton always appends a turn's tokens to those before it:
    data: continuous_token.{enable,model_family}
  the model's own processor sizes each image:
    data: image_patch_size
  the run folder has whole checkpoints, all responses and the final model; see also baton export:
    "{actor_rollout_ref.actor,critic}.checkpoint": save_contents async_save strict mbridge_config.*
    trainer: >-
      max_critic_ckpt_to_keep del_local_ckpt_after_load rollout_data_dir validation_data_dir
    reward: reward_kwargs.overlong_buffer_cfg.log
  baton logs the load on a mixture's experts in every step:
    actor_rollout_ref.rollout: moe_load_balance_metrics_interval
  baton has no profiler or tracer:
    $trained: profiler.* profile.*
    actor_rollout_ref: profiler.*
    actor_rollout_ref.rollout: profiler.* trace.* prometheus.*
    trainer: profile_{steps,interval,continuous_steps} {controller,worker}_nsight_options.* npu_profile.*
    "": global_profiler.* profiler.* skip.*

# By reason, each with the values that are harmless. null always is.
unsupported:
  baton computes in bfloat16 or float32:
    actor_rollout_ref.rollout: {dtype: [bfloat16, bf16, float32, fp32, auto]}
  baton samples each response from the policy, to its end:
    actor_rollout_ref.rollout:
      ignore_eos: [false]
      do_sample: [true]
      over_sample_rate: [0]
      repetition_penalty: [1]
      use_fire_sampling: [false]
      skip_rollout: [false]
      multi_turn.num_repeat_rollouts: []
    skip: {"{rollout,rollout_tq,async_rollout}.enable": [false]}
  baton starts from the weights at the model's path, and never from random ones:
    $trained: {load_weight: [true]}
    reward.reward_model: {load_weight: [true]}
  asynchronous training has other rules in baton; see baton.rollout.max_lag and baton.cluster.colocate:
    trainer: {v1.trainer_mode: [sync], v1.sync.parameter_sync_step: [1]}
    actor_rollout_ref: {hybrid_engine: [true], rollout.nnodes: [0]}
    "": {async_training.*: [], "rollout.{nnodes,n_gpus_per_node,total_rollout_steps}": []}
  baton cannot run classes that are written against verl's own; for an agent, see baton.rollout.agent:
    data: {sampler.class_path: [], datagen.path: []}
    actor_rollout_ref.rollout:
      agent.{agent_loop_config_path,custom_async_server.*}: []
      multi_turn.{interaction_config_path,completion_callback}: []
    reward.reward_manager: {source: [register], module.path: []}
    trainer: {checkpoint_callback_class: [], v1.sampler.custom_sampler.*: []}
  baton reads these columns by their usual names; write the files that way:
    data:
      tools_key: [tools]
      enable_thinking_key: [enable_thinking]
      enable_thinking_default: [none]
  baton runs code in its own sandbox, as the reward code; put rate limits in a reward function:
    reward: {sandbox_fusion.url: [], "max_{concurrent,rpm,tpm}": []}
  baton's reward model reads whole texts:
    reward.reward_model: {max_length: []}
  baton resumes the whole state; for a remote folder, see baton.checkpoint.dir:
    "{actor_rollout_ref.actor,critic}.checkpoint":
      load_contents: [[model, optimizer, extra], [model, optimizer, extra, hf_model]]
    trainer: {default_hdfs_dir: []}
  baton verl trains or measures; trainer.val_only=true keeps the responses too:
    data: {output_path: []}
