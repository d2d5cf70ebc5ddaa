package partseal.label_test

import data.partseal.label

facts := {"stated": "text/plain", "sniffed": [], "categories": [], "detected": [], "claims": [], "origin": [], "tool": []}

labelled(changes) := found.label if {
	given := object.union(facts, changes) # regal ignore:external-reference
	found := label.result with input as given # regal ignore:external-reference,with-outside-test-context
}

test_the_strictest_declaration_wins if {
	found := labelled({"categories": ["financial"], "sniffed": ["application/dicom"]})
	found.declarations == {"text", "bill", "scan"}
	found.purposes == {"treatment"}
	found.max_size == 50
	found.seal_to == {"role:billing", "clearance:high", "certified:hipaa"}
}

test_hipaa_implies_high_no_cache_and_audit if {
	found := labelled({"claims": [{"compliance": ["hipaa"]}]})
	[found.confidentiality, found.no_cache, found.every_access] == ["high", true, true]
}

test_a_claim_cannot_loosen if labelled({"claims": [{"confidentiality": "public", "max_size": 999}]}) == labelled({})

test_each_type_must_be_declared if labelled({"sniffed": ["application/pdf"]}).undeclared == {"application/pdf"}

test_octet_stream_states_nothing_only_when_something_was_sniffed if {
	count(labelled({"stated": "application/octet-stream", "sniffed": ["text/plain"]}).undeclared) == 0
	count(labelled({"stated": "application/octet-stream"}).undeclared) == 1
}

test_a_category_must_be_known if {
	labelled({"categories": ["finance"]}).undeclared == {"category"}
	labelled({"stated": "application/dicom", "categories": ["financial"]}).undeclared == {"category"}
	count(labelled({"categories": ["financial", "memo"]}).undeclared) == 0
}

test_a_detector_raises_the_label if {
	labelled({"detected": ["credit-card"]}).signed
	not labelled({"detected": ["email"]}).signed
}

test_every_declaration_must_allow_an_emergency if {
	labelled({"stated": "application/dicom"}).emergency == {"role:clinician"}
	count(labelled({"stated": "application/dicom", "sniffed": ["text/plain"]}).emergency) == 0
}

test_a_claim_cannot_grant_an_emergency if count(labelled({"claims": [{"emergency": ["id:me"]}]}).emergency) == 0

test_malformed_facts_get_no_label if {
	not labelled({"sniffed": "application/pdf"})
	not labelled({"claims": [{"confidentiality": "secret"}]})
	not labelled({"claims": [{"sealed": false}]})
}
