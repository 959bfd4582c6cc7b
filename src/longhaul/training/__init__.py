"""Training: the loop, the parts of a recipe, and checkpoints. It knows no model by name.

To follow a setting such as `batch_size` from the config to the loop:

1. `settings.TrainSettings` validates an experiment's `train` group.
2. `longhaul.plan.experiments` puts it in the train task's settings, and so in its key.
3. The job, `longhaul.stages.train`, reads it back, and builds a `step.TrainStep` and a
   `loop.Trainer`.
4. `data.loader_for` makes batches of that size, `micro_batches` deals each batch to the ranks, and
   `Trainer._run_epoch` passes it to the step.

The learning rate is in `lr_scheduler`, distributed training in `distributed` and `gradients`, and
preemption in `loop` and `checkpoint`.
"""
