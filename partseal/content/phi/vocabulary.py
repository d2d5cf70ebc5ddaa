"""The words of clinical English that decide whether the ones beside them are a name. All are in lower case."""

import re


def listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


def either(words: frozenset[str]) -> str:
    """Return a pattern for any of the words."""
    return "|".join(sorted(words))


# Never part of a person's name.
FUNCTION = listed("""
    a an the this that these those and or but nor if then than so as at by for from in into of off on onto out over per
    to up via with w without re about after before during since until till while when where which who whom whose what
    why how i me my we us our you your he him his she her it its they them their is am are was were be been being has
    have had do does did can could would should shall must might not no yes none all any some each both other another
    also here there now today yesterday tomorrow tonight again still very please thanks thank unknown unnamed male
    female man woman boy girl baby infant child adult patient patients pt pts name date dob age aged sex gender mrn ssn
    id phone tel fax email address room bed self family said says states reports denies called notified aware updated
    paged visited present presents presented seen admitted discharged who's he's she's it's n/a na nil null true false
    redacted else ever monday tuesday wednesday thursday friday saturday sunday january february september october
    november december team colleague colleagues madam sirs staff doctor doctors nurse
""")
TITLES = listed("""
    mr mrs ms miss mx dr drs doctor prof professor sir dame rev reverend pastor rabbi imam chaplain sgt officer nurse
    sister father fr master aunt uncle
""")
PLAIN_TITLES = listed("mr mrs mx dr drs prof")  # the others have another meaning too
CREDENTIALS = listed("""
    md do rn np pa pa-c phd pharmd lpn lvn cna crna aprn fnp fnp-c fnp-bc dnp msw lcsw licsw rd rrt dpt otr dds dmd dpm
    mbbs mbchb frcp frcs mrcp mrcgp facc facs facp bsn msn cnm psyd jr sr esq
""")
KIN = listed("""
    wife husband spouse partner son daughter dtr dau mother mom mum father dad brother sister sibling aunt uncle niece
    nephew cousin grandson granddaughter grandmother grandfather grandma grandpa fiance fiancee boyfriend girlfriend
    friend neighbor neighbour caregiver carer guardian proxy hcp poa roommate stepson stepdaughter son-in-law
    daughter-in-law mother-in-law father-in-law sister-in-law brother-in-law twin baby child boy girl stepfather
    stepmother grandchild gf bf fob hubby sis bro nana granny auntie kid godmother godfather ex-wife ex-husband
""")
ROLES = listed("""
    provider assistant author guarantor subscriber counselor counsellor anesthesiologist radiologist pathologist
    neurologist patient pt client resident male female man woman gentleman lady veteran named called nee aka rn np pa md
    ho sw cm rt lpn cna nurse attending intern fellow surgeon physician pcp gp therapist pharmacist worker manager
    interpreter chaplain midwife dietitian cardiologist oncologist psychiatrist consultant registrar dear hi hello
    thanks regards sincerely thx cheers attn decedent deceased participant student boss supervisor coworker teacher
    landlord doula aide tech coach attorney lawyer adjuster rep
""")
LETTERED = listed("vitamin vit hepatitis hep type group class stage grade factor protein part")
PARTICLES = listed("van von der den de del della di da dos das du la le el al bin ibn bint ben st mc mac ter")

# What an eponym names, as in `Wells score`.
NAMED_THINGS = listed("""
    disease diseases spotted needle clamp trocar forceps retractor blade syndrome disorder sign reflex score scale
    criteria criterion index classification class stage staging grade grading questionnaire inventory maneuver manoeuvre
    phenomenon triad law rule rules formula equation risk trial study protocol regimen diet method technique procedure
    operation repair fundoplication anastomosis test testing stain smear assay virus fever encephalitis encephalopathy
    palsy lymphoma sarcoma tumor tumour carcinoma ulcer cyst node nodes nodule cell cells body bodies fracture hernia
    tear lesion aneurysm diverticulum esophagus oesophagus thyroiditis angina anemia anaemia ataxia chorea dystrophy
    dementia aphasia contracture neuroma deformity anomaly malformation murmur catheter cath tube drain line shunt valve
    filter pump mask collar boot splint lift monitor pouch gland duct tendon position incision block respirations
    breathing solution lactate wort guideline guidelines definition model calculator chart curve coma pain depression
    anxiety cognitive sleepiness stool ankle knee heart fall exercises contractions brace grid stem sump flap graft
    lines spots pupil ratio category sequence mucosa
""")
# As in `pouch of Douglas`.
NAMED_PARTS = listed(
    "pouch circle ligament sphincter tetralogy islets loop bundle angle ampulla canal foramen triangle"
)
# After `Maria's`, these are hers.
OWNED_THINGS = listed("""
    disease score test testing procedure operation risk study diet regimen chart pain depression anxiety heart knee
    ankle fall stool tumor tumour fracture catheter tube drain line pump position incision breathing fever body ulcer
    lesion stage grade dementia anemia murmur valve hernia lymphoma carcinoma cognitive exercises monitor mask lactate
""")
EPONYMS = listed("""
    achilles addison allen allred alzheimer amsler apgar apgars apley asperger babinski baker bankart barlow barre
    barrett bartholin bell bence berg betke billroth bishop boerhaave bosniak bouchard bovie braden braxton breslow
    bricker broca brudzinski brugada budd buerger burkitt caprini centor chaddock chagas charcot cheyne chiari chvostek
    cobb cockcroft colles conn coombs creutzfeldt crohn cushing dandy danlos dix dobhoff doppler down duchenne duke
    dupuytren ebola ehlers epley epstein ewing fallot fanconi finkelstein fleischner foley fontan fournier fowler
    framingham galeazzi ganz gaucher gault gehrig ghon gilbert glasgow gleason goodpasture gower gram graves guillain
    hallpike harris hartmann hashimoto hasson hawkins heberden heimlich hemovac henoch hickman hicks hinchey
    hirschsprung hodgkin holter homan homans horner hounsfield hoyer humphrey huntington hurthle ishihara jakob janeway
    kaposi karnofsky kawasaki kegel kehr kerley kerlix kernig killip kleihauer klinefelter kocher korsakoff kussmaul
    lachman langerhans leiden lasegue leopold levine lewy lhermitte lisfranc lou luer lyme lynch mallampati mallory
    marfan mcburney mcmurray meckel meniere merkel mobitz mohs monteggia morison moro morse murphy neer nile nissen
    norovirus ortolani osborn osgood osler paget parkinson penrose perthes peyronie pfannenstiel phalen pratt prinzmetal
    pugh purkinje quervain rankin ranson raynaud reiter reye ringer rinne romberg roux rovsing sachs salter schatzki
    schirmer schlatter schmorl schwann seldinger sjogren snellen spurling sternberg stevens stokes swan takayasu
    takotsubo tanner thompson tinel tinetti tourette trendelenburg trousseau turner tzanck valsalva venturi veress
    virchow waldenstrom weber wegener weiss wells wenckebach wernicke whipple willebrand willis wilms wilson wolff
    yankauer zenker zika zollinger
""")
ALSO_SURNAMES = listed("""
    allen baker barrett bell bishop braxton cobb duke ewing fowler gilbert graves harris hawkins hicks humphrey levine
    lynch mallory moro morse murphy pratt salter stevens tanner thompson turner weber weiss wells willis wilson wolff
""")
# The lists have these as names or towns, and notes and programs have them as words.
EVERYDAY = listed("""
    max vena vera walker frank iris bursa carina concha nadir melena ginger basil hazel ruby molly johnny vial ethyl
    ether hymen serum stent char len lon lat geo dev val rand ping sha theta beta eta nova atlas porter berry daisy lacy
    dolly buck bud chuck ham jade opal rusty sterling hale hardy wade nick tucker temp arg args json foo bar
""")
CLINICAL = listed("""
    abd abg abx ac ace acei acl acs ada adhd adl adls adm af afb afeb afib a-fib aha acc ahi aids aki alk alt ama amb
    ams ana anc ao aox appt approx arb ards asa asap ascvd assoc ast av avr ax bid bilat bipap bka ble bm bmi bmp bnp bp
    bph bpm brbpr bs bsa bue bun bx cabg cad cath cbc cbg cbt ccu cdc ceph chem chemo chf chol cicu ciwa ckd cll cml cmp
    cmv cns cont copd covid cp cpap cpr cr creat crp crrt csf ct cta ctab cv cva cvicu cvp cx cxr dbp dc ddx derm dexa
    diff dispo dka dm dmard dme dmards dnr dni doac doacs doc colon pls dsg dvt dx ebv ecg echo ecmo ecog ed eeg ef egd
    egfr ekg emg ems endo ent eomi ep epi er ercp esbl esr esrd etoh ett eval ext fda fena ffp fhx fio flu fsbs fu fx
    gad gcs gdmt gen gerd gfr gi glp gluc gsw gtt gu gyn hba hbv hcg hct hctz hcv hd hdl heent heme hep hf hfnc hfpef
    hfref hgb hiv hld hob hosp hpi hpv hr hrt hs hsv htn hx iabp ibd ibs icd icp icu idsa ild im incl inr intol io ip ir
    iud iv ivc ivf ivig ivp jp jvd jvp kub lad lbbb lcx ldh ldl lfts lft lle lll llq lmp lmwh loc los lp ltac ltach ltc
    lue lul luq lv lvad lvef lvh lytes mae mag map mar mca mcl mcp mcv mdd mdi med meds mets mgmt mi micu mmse moca mra
    mri mrcp mrsa ms msk mssa mva mvc nad nafld nash nc nccn neb nebs neg neph neuro ng ngt nhs nice nicu nih nihss nka
    nkda noac noc npo nrb ns nsaid nsaids nsclc nsr nstemi nt nyha ob obgyn ocd ogt onc oob op ophtho ortho osa osh ot
    otc outpt inpt pacu pap pca pci pcos pcp pcr pd pe peds peep peg perrl perrla pet pft pfts phos phq picc picu pip
    piv plt pmh pmhx pna po pod postop post-op ppd ppi preop pre-op prbc prn psa psh psych ptsd ptt pulm pvc pvcs pvd
    qam qd qhs qid qod qpm qrs qt qtc ra rbbb rbc rca rec recs rehab resp rheum rle rll rlq rm rml rom ros rr rrr rsv
    rue rul ruq rv rvr rx sah sao sats sbo sbp sc scd scds sdh sglt shx sicu sirs sl sle slp snf snri sob spo sq ssi
    ssri ssris std stemi sti subq svt sx sxs tachy tavr tb tbi tee tele tha tia tid tka tmj tnf tpa tpn trach trop trops
    tsh tte ttp tx ua uc uop uri uro uspstf uti va vac vanc vanco vbg vent vit vre vs vss vt vte wbc wnl wob wt xr xray
    yo yr yrs brady coli pylori aureus difficile staph strep klebsiella pseudomonas candida enterococcus enterobacter
    proteus serratia legionella listeria salmonella shigella giardia aspergillus norco percocet augmentin keflex senna
    trelegy nepro ensure glucerna jevity tegaderm mepilex xeroform aquacel dexcom impella watchman medtronic omnipod
    libre tums lido neo levo dilt amio fent prop lasix breo ellipta caltrate ocuvite mucinex robitussin vicodin lortab
    medicare medicaid tricare hipaa npi dea acct fhir dicom loinc snomed pubmed cochrane uptodate medline json csv pdf
    http https api url hispanic latino latina caucasian asian african american english spanish mandarin cantonese
    vietnamese arabic french russian chinese jewish ashkenazi catholic christian muslim hindu mediterranean european
    indian native pacific ok okay info etc min mins hrs wk wks mo mos temp lab labs sig disp tab tabs cap caps dept attn
    appts
""")
CLINICAL_FORM = re.compile(
    r"(?:non|post|pre)-[a-z-]+|(?:hyper|hypo|anti|non|post|peri|intra|neuro|cardio|gastro|hepat|nephr|immun"
    r"|thromb|osteo|broncho|chemo|pharma|radio|psycho|haem|hemo|contra|multi|poly|micro|endo|para[a-z]{3})[a-z-]{2,}"
    r"(?:al|ic|ar|in|ia|sm|[^k]y|nt|ed|ing|um|id|or|er|se|ne|te|le|op)s?"  # or else Polyakov would be one
    r"|[a-z-]{2,}(?:itis|osis|[ae]mia|emic|pathy|pathies|tomy|plasty|scopy|graphy|ogram|ology|ologist|logic|algia|uria"
    r"|penia|pnea|plegia|rrhea|lysis|genic|cardia|cyte|ative|ness|ity|ities|ical|ally|ized|ised|ated|ating|ment|tion"
    r"|sion|ous|ular|able|ive|therapy|mab|nib|pril|olol|statin|sartan|azole|mycin|cillin|oxacin|flozin|tide|[nt]oma)s?"
)

# Facilities.
FACILITIES = listed("""
    hospital hospitals hosp clinic clinics infirmary hospice sanatorium healthcare pharmacy polyclinic
""")
FACILITY_PHRASE = re.compile(
    r"(?:(?:medical|med|health|cancer|care|surgery|surgical|rehab|rehabilitation|dialysis|trauma|heart|treatment"
    r"|imaging)\.? (?:center|centre|ctr|cntr|group|institute|system|practice|associates|facility)"
    r"|(?:nursing|care|rest|retirement|funeral|group) (?:home|facility)|(?:assisted|senior) living"
    r"|(?:urgent|health) care|home (?:care|health)"
    r"|(?:high|middle|elementary|primary) school|family (?:practice|medicine))\b"
)
# These make a facility only of a proper name.
ENDINGS = listed("""
    center centre ctr cntr health medical general gen memorial regional institute university univ college school academy
    associates rehab rehabilitation lodge village methodist presbyterian baptist lutheran adventist
    children childrens vamc campus pavilion laboratories diagnostics pediatrics orthopedics inc llc ltd corp corporation
    company trust
""")
# These end the names of care homes and estates, and have little other use in a note.
ESTATES = listed("acres meadows oaks pines hills springs estates towers commons pointe haven grove manor gardens")
LANDMARKS = ESTATES | listed("""
    woods heights creek harbor harbour island beach park valley lake ranch farms plaza mall reservation church mosque
    synagogue chapel shelter elementary prison jail airport stadium hotel motel inn apartments
""")
TRADES = listed("""
    foods steel motors electric airlines industries manufacturing construction trucking logistics
    store market mills plant factory unified district railroad mortuary restaurant
""")
WEAK_ENDINGS = listed("surgery practice group er ed icu labs office house med va cardiology oncology")
AREAS = listed("county parish township borough")
STREETS = listed("street avenue ave road rd boulevard blvd parkway pkwy highway hwy terrace crescent")
SAINTS = listed("st saint mt mount ft fort lake")
FACILITY_NAMES = listed("""
    general memorial regional community county city university children childrens women mercy samaritan methodist
    baptist presbyterian lutheran veterans central downtown valley lakeside riverside sacred holy royal saint st mt
    mount grace hope providence metro metropolitan north south east west northwest northeast southwest southeast good
""")
SERVICES = listed("""
    outside local brief home mental public behavioral behavioural occupational primary urgent emergency outpatient
    inpatient acute subacute chronic skilled nursing medical med health care surgical surgery specialty teaching
    tertiary rural urban referring receiving previous prior current same nearest new follow-up followup walk-in free
    private day pain wound heart failure sleep memory diabetes diabetic renal kidney liver lung breast eye skin spine
    stroke cancer fracture transplant dialysis infusion anticoagulation coumadin lipid allergy asthma travel fertility
    prenatal antenatal pediatric paediatric pediatrics geriatric psychiatric psychiatry orthopedic orthopaedic
    orthopedics pulmonary vascular cardiac dental sports medicine internal family physical trauma burn rehabilitation
    palliative intensive critical level department unit ward floor service services triage admission discharge baseline
    rest night bedtime risk goal bedside birth time times work school least onset presentation diagnosis screening visit
    week month stage grade type step phase high low moderate increased assisted senior imaging treatment sexual
    reproductive global population digital mail retail call contact methadone endocrine infectious disease respiratory
    chest hand foot headache epilepsy weight bariatric maternal labor delivery down employee
""")
BODIES = listed("world national american european international federal society association organization organisation")
