#!/bin/sh
# render.sh HELM FOLDER: writes the plain manifests, which are the chart with its default values.
set -eu

helm=$1 chart=$(dirname "$0")/profd

render() {
    echo "# Made from deploy/helm/profd by \`make manifests\`."
    "$helm" template profd "$chart" --namespace profd "$@" | sed '/^# Source: /d; /^$/d'
}

render --set createNamespace=true --set injection.enabled=false >"$2/profd.yaml"
render --api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy \
    --show-only templates/injection.yaml >"$2/injection.yaml"
