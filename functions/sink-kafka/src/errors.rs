//! Maps Kafka's errors to retry actions. librdkafka has already retried those that the protocol defines as retriable.

use albireo_core::{RetryAction, SinkError};
use anyhow::anyhow;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

/// The cause of a failure to store a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    /// The message, or another in its record batch, is invalid.
    Message,
    Topic,
    TopicMissing,
    /// No acknowledgement arrived: the partition has no leader or too few in-sync replicas, or the cluster is down.
    Timeout,
    Cluster,
}

impl ErrorClass {
    pub fn from_code(code: Code) -> Self {
        match code {
            Code::MessageSizeTooLarge
            | Code::MessageBatchTooLarge
            | Code::InvalidMessageSize
            | Code::InvalidRecord
            | Code::InvalidDifferentRecord => Self::Message,
            Code::TopicAuthorizationFailed
            | Code::InvalidTopic
            | Code::InvalidTimestamp
            | Code::LeaderNotAvailable
            | Code::NotEnoughReplicas
            | Code::NotEnoughReplicasAfterAppend
            | Code::PolicyViolation
            | Code::Retry
            | Code::UnsupportedCompressionType => Self::Topic,
            Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownTopicId | Code::UnknownPartition => {
                Self::TopicMissing
            }
            // Despite the name, librdkafka removed a deleted partition while the message was queued there for a retry.
            Code::BrokerDestroy => Self::TopicMissing,
            Code::MessageTimedOut | Code::RequestTimedOut | Code::OperationTimedOut | Code::TimedOutQueue => {
                Self::Timeout
            }
            _ => Self::Cluster,
        }
    }
}

pub fn get_code(error: &KafkaError) -> Code {
    error.rdkafka_error_code().unwrap_or(Code::Fail)
}

pub fn classify_produce_error(topic: &str, code: Code) -> SinkError {
    let hint = match code {
        Code::MessageSizeTooLarge => "; raise the topic's max.message.bytes, or try compression=zstd",
        Code::MessageBatchTooLarge => "; raise the topic's segment.bytes",
        Code::TopicAuthorizationFailed => "; this user needs Describe and Write on it",
        Code::InvalidTimestamp => "; the local clock differs too much from the broker's",
        Code::LeaderNotAvailable | Code::MessageTimedOut => "; a partition has no leader, or too few in-sync replicas",
        Code::Retry => "; the broker acknowledged only a later message",
        _ => "",
    };
    let retry_action = match ErrorClass::from_code(code) {
        ErrorClass::Message => RetryAction::Reject,
        ErrorClass::Topic | ErrorClass::TopicMissing | ErrorClass::Timeout => RetryAction::RetryDestination,
        ErrorClass::Cluster => RetryAction::RetrySink,
    };
    retry_action.with_cause(anyhow!("topic {topic} did not accept the message: {code}{hint}"))
}

pub fn classify_creation_error(topic: &str, code: Code) -> SinkError {
    let (retry_action, hint) = match code {
        // Generated topic names are valid, so a name collision is the only possible cause.
        Code::InvalidTopic => (
            RetryAction::Reject,
            "Kafka has a topic whose name differs only in . and _; delete that one, or add a name mapping",
        ),
        Code::InvalidReplicationFactor => {
            (RetryAction::RetryDestination, "replication_factor exceeds the number of live brokers")
        }
        _ => (RetryAction::RetryDestination, "create it, or grant this user Create on it"),
    };
    retry_action.with_cause(anyhow!("cannot create topic {topic}: {code}; {hint}"))
}
