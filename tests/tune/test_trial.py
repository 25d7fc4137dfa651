import optuna

import polymoe


def test_optunas_callback_gives_its_result_in_a_study_with_several_objectives(project):
    def objective(trial):
        callback = polymoe.OptunaCallback(trial)
        summary = project.train("train.steps=2", "eval.every=1", callbacks=[callback])
        return callback.result(), summary["step"]

    study = optuna.create_study(directions=["minimize", "maximize"])
    study.optimize(objective, n_trials=1)
    assert study.trials[0].values == [project.metrics()[-1]["eval/loss"], 2]
