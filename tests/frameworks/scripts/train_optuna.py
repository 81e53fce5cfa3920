import optuna
import progress


def done():
    return len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]))


def objective(trial):
    trial.suggest_float("rate", 0, 1)
    progress.begin(done(), seconds=5)  # A database that changes by itself is stored this often.
    return progress.score(done())


study = optuna.create_study(
    storage="sqlite:///out/study.db", study_name="search", direction="maximize", load_if_exists=True
)
study.optimize(objective, n_trials=progress.EPOCHS - done())
assert study.best_value == progress.score(progress.BEST)
