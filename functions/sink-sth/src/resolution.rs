//! The periods by which samples are aggregated, in UTC.

use std::ops::RangeInclusive;

use albireo_mongo::to_bson_date;
use jiff::{Timestamp, civil, tz::Offset};
use mongodb::bson::DateTime;
use serde::{Deserialize, Serialize};

/// The duration of one point. A document contains the points of the next longer period, which is its range.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Resolution {
    Month,
    Day,
    Hour,
    Minute,
    Second,
}

impl Resolution {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn range(self) -> &'static str {
        match self {
            Self::Month => "year",
            Self::Day => "month",
            Self::Hour => "day",
            Self::Minute => "hour",
            Self::Second => "minute",
        }
    }

    pub fn offsets(self) -> RangeInclusive<i32> {
        match self {
            Self::Month => 1..=12,
            Self::Day => 1..=31,
            Self::Hour => 0..=23,
            Self::Minute | Self::Second => 0..=59,
        }
    }

    /// Returns the start of the range that contains `time`, and the offset of the point that contains it.
    pub fn locate_point(self, time: Timestamp) -> (DateTime, i32) {
        let utc = Offset::UTC.to_datetime(time);
        let (origin, offset) = match self {
            Self::Month => (civil::date(utc.year(), 1, 1).into(), utc.month()),
            Self::Day => (utc.date().first_of_month().into(), utc.day()),
            Self::Hour => (utc.start_of_day(), utc.hour()),
            Self::Minute => (utc.date().at(utc.hour(), 0, 0, 0), utc.minute()),
            Self::Second => (utc.date().at(utc.hour(), utc.minute(), 0, 0), utc.second()),
        };
        (to_bson_date(Offset::UTC.to_timestamp(origin).unwrap_or(Timestamp::MIN)), offset.into())
    }
}
