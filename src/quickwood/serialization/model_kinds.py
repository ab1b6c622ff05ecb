"""The kinds of model that a file can contain."""

# Public class name -> (module that defines its record, record name). Importing that module
# registers all nested records, so a file never names a module to import.
MODEL_KINDS: dict[str, tuple[str, str]] = {
    "QuickwoodClassifier": ("quickwood.estimators.table_model", "table_model"),
    "QuickwoodRegressor": ("quickwood.estimators.table_model", "table_model"),
    "QuickwoodRanker": ("quickwood.estimators.table_model", "table_model"),
    "AdaBoostClassifier": ("quickwood.estimators.table_model", "table_model"),
    "AdaBoostRegressor": ("quickwood.estimators.table_model", "table_model"),
    "Recommender": ("quickwood.recommender.state", "recommender"),
    "ClickModel": ("quickwood.clicks.state", "click_model"),
}
