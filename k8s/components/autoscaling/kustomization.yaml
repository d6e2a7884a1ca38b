apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaledobject.yaml
# The scaler watches the topics and groups that the settings name.
replacements:
  - source: {kind: ConfigMap, name: settings, fieldPath: data.SYNTHFLAG_TOPIC_PREFIX}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.topic]
        options: {delimiter: ., index: 0}
  - source: {kind: ConfigMap, name: settings, fieldPath: data.SYNTHFLAG_KAFKA_GROUP}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.consumerGroup]
        options: {delimiter: ., index: 0}
