import sys

import progress
import xgboost


class Report(xgboost.callback.TrainingCallback):
    def before_iteration(self, model, epoch, evals_log):
        progress.begin(model.num_boosted_rounds())


booster = xgboost.Booster(model_file=sys.argv[1]) if sys.argv[1:] else None
booster = xgboost.train(
    {"objective": "binary:logistic"},
    xgboost.DMatrix(*progress.arrays()),
    progress.EPOCHS - (booster.num_boosted_rounds() if booster else 0),
    xgb_model=booster,
    callbacks=[Report(), xgboost.callback.TrainingCheckPoint("out", interval=1)],
)
booster.save_model("out/final.ubj")
