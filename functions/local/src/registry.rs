//! The kinds of sink that the `albireo` command links.

use albireo_core::Registry;
use anyhow::anyhow;
use itertools::Itertools;

/// Takes the Cargo feature and the crate of each optional sink.
macro_rules! register_sinks {
    ($($feature:literal => $sink_crate:ident,)*) => {
        /// SQLite, which is the default, and each kind whose Cargo feature is enabled.
        pub static REGISTRY: Registry = Registry(&[
            &albireo_sink_sqlite::DESCRIPTOR,
            $(#[cfg(feature = $feature)] &$sink_crate::DESCRIPTOR,)*
        ]);

        /// Each sink feature, and whether it is enabled.
        const SINK_FEATURES: &[(&str, bool)] = &[$(($feature, cfg!(feature = $feature)),)*];
    };
}

register_sinks! {
    "mysql" => albireo_sink_mysql,
    "postgresql" => albireo_sink_postgresql,
    "mongodb" => albireo_sink_mongodb,
    "sth" => albireo_sink_sth,
    "hdfs" => albireo_sink_hdfs,
    "ckan" => albireo_sink_ckan,
    "dynamodb" => albireo_sink_dynamodb,
    "kafka" => albireo_sink_kafka,
    "log" => albireo_sink_log,
}

/// If `error` reports an unknown kind of sink, appends the sink features that this binary was built without.
pub fn add_feature_hint(error: anyhow::Error) -> anyhow::Error {
    append_disabled_features(error, SINK_FEATURES)
}

fn append_disabled_features(error: anyhow::Error, features: &[(&str, bool)]) -> anyhow::Error {
    let disabled = features.iter().filter(|(_, is_enabled)| !is_enabled).map(|(feature, _)| feature).join(", ");
    if disabled.is_empty() || !error.root_cause().to_string().starts_with("unknown kind of sink") {
        return error;
    }
    anyhow!(
        "{error:#}\nThis binary was built without the sink features {disabled}. \
         To use one, rebuild with --features NAME, or with the default features."
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_error(url: &str, features: &[(&str, bool)]) -> String {
        append_disabled_features(REGISTRY.parse_sink(url).err().unwrap(), features).to_string()
    }

    #[test]
    fn only_an_unknown_kind_lists_the_disabled_features() {
        let features = [("mysql", false), ("log", true), ("kafka", false)];
        let message = format_error("other://host", &features);
        assert!(message.contains("\"other\"") && message.contains("sink features mysql, kafka."), "{message}");
        assert!(!format_error("other://host", &[("log", true)]).contains("built without"));
        assert!(!format_error("sqlite:?name=A", &features).contains("built without"));
    }
}
