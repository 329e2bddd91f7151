# The keys of the algorithm and the optimizer. run.yaml explains the form.

translated:
  actor_rollout_ref.ref.model: {path: null}
  actor_rollout_ref.actor:
    ppo_mini_batch_size: 256
    ppo_epochs: 1
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
    tau_pos: 1.0
    tau_neg: 1.05
    policy_loss.loss_mode: vanilla
    policy_loss.clip_cov_ratio: 0.0002
    policy_loss.clip_cov_lb: 1.0
    policy_loss.clip_cov_ub: 5.0
    policy_loss.kl_cov_ratio: 0.0002
    policy_loss.ppo_kl_coef: 0.1
    policy_loss.dro_beta: null
    loss_agg_mode: token-mean
    loss_scale_factor: null
    entropy_coeff: 0
    use_kl_loss: false
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    optim.lr: 1e-6
  "{actor_rollout_ref.actor,critic}.optim":
    optimizer: AdamW
    weight_decay: 0.01
    betas: [0.9, 0.999]
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
    min_lr: 0.0
    lr_decay_steps: null
    zero_indexed_step: true
    eps: 1e-8
    override_optimizer_config.{,adam_}eps: null
  actor_rollout_ref.rollout: {logprobs_mode: processed_logprobs}
  critic:
    enable: null
    model.{path,tokenizer_path,hf_config_path}: null
    model.trust_remote_code: false
    optim.lr: 1e-5
    cliprange_value: 0.5
    ppo_mini_batch_size: ${actor_rollout_ref.actor.ppo_mini_batch_size}
    ppo_epochs: ${actor_rollout_ref.actor.ppo_epochs}
    loss_agg_mode: ${actor_rollout_ref.actor.loss_agg_mode}
    loss_scale_factor: ${actor_rollout_ref.actor.loss_scale_factor}
  algorithm:
    adv_estimator: gae
    gamma: 1.0
    lam: 1.0
    norm_adv_by_std_in_grpo: true
    gdpo_reward_{keys,weights}: null
    use_kl_in_reward: false
    kl_penalty: kl
    kl_ctrl.type: fixed
    kl_ctrl.kl_coef: 0.001
    kl_ctrl.target_kl: 0.1
    kl_ctrl.horizon: 10000
    filter_groups.enable: false
    filter_groups.metric: reward
    filter_groups.max_num_gen_batches: 0
    rollout_correction.rollout_{is,rs,rs_threshold}: null
    rollout_correction.rollout_is_threshold: 2.0
    rollout_correction.rollout_is_batch_normalize: false
    rollout_correction.bypass_mode: false
    rollout_correction.loss_type: ppo_clip
  distillation:
    enabled: false
    teacher_key: data_source
    teacher_models.{*,teacher_model.model_path}: null
    distillation_loss.topk: 32
    distillation_loss.{loss_max,log_prob_min}_clamp: null
    distillation_loss.loss_mode: k3
    distillation_loss.use_task_rewards: true
    distillation_loss.use_policy_gradient: false
    distillation_loss.distillation_loss_coef: 1.0
    distillation_loss.policy_loss_mode: vanilla
    distillation_loss.clip_ratio{,_low,_high}: 0.2

not_needed:
  baton starts and places its own workers, in the environment that it or Ray was started in:
    distillation: >-
      n_gpus_per_node nnodes teacher_models.teacher_model.{key,num_replicas,inference.*}
  baton's output head always works in chunks:
    distillation.distillation_loss: use_chunked_topk chunked_topk_chunk_size

unsupported:
  baton's critic trains all its weights:
    critic.model: {"{lora_,lora.}rank": [0], "{lora_,lora.}adapter_path": [], custom_chat_template: []}
  baton has torch's AdamW and SGD, with a warm-up and a constant, cosine or linear rate:
    "{actor_rollout_ref.actor,critic}.optim":
      optimizer_impl: [torch.optim]
      num_cycles: [0.5]
      "{lr_warmup_init,lr_start,init_lr_ratio}": [0]
      lr_decay_ratio: [1]
      "{weight_decay,wd}_incr_style": [constant]
      override_optimizer_config: []
      override_optimizer_config.*: []
      override_optimizer_config.decoupled_weight_decay: [true]
  baton runs a teacher in the policy's precision:
    distillation.teacher_models.teacher_model: {inference.quantization: []}
  baton lacks this algorithm:
    algorithm:
      use_pf_ppo: [false]
      rollout_correction.rollout_{rs_threshold_lower,token_veto_threshold}: []
