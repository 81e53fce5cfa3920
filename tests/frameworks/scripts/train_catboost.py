import catboost
import progress


class Report:
    def after_iteration(self, info):
        progress.begin(info.iteration - 1)  # Its snapshot is still to come.
        return True


model = catboost.CatBoostClassifier(progress.EPOCHS, train_dir="out", thread_count=1)
model.fit(*progress.arrays(), save_snapshot=True, snapshot_interval=0, callbacks=[Report()])
model.save_model("out/model.cbm")
