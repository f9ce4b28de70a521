-- Each listing in its plain, verbose and system forms, and with a pattern.
\d \d+ \d b* \dS+
\da \da b*
\dA \dA+ \dA b*
\dAc \dAc+ \dAc b*
\dAf \dAf+ \dAf b*
\dAo \dAo+ \dAo b*
\dAp \dAp+ \dAp b*
\db \db+ \db b*
\dc \dc+ \dc b* \dcS+
\dC \dC+ \dC b*
\dd \dd b*
\dD \dD+ \dD b* \dDS+
\ddp \ddp b*
\dE \dE+ \dE b*
\des \des+ \des b*
\det \det+ \det b*
\deu \deu+ \deu b*
\dew \dew+ \dew b*
\df \df+ \df b* \dfS+
\dfa \dfa+ \dfa b*
\dfn \dfn+ \dfn b*
\dfp \dfp+ \dfp b*
\dft \dft+ \dft b*
\dfw \dfw+ \dfw b*
\dF \dF+ \dF b*
\dFd \dFd+ \dFd b*
\dFp \dFp+ \dFp b*
\dFt \dFt+ \dFt b*
\dg \dg+ \dg b*
\di \di+ \di b* \diS+
\dl \dl+ \dl b*
\dL \dL+ \dL b* \dLS+
\dm \dm+ \dm b*
\dn \dn+ \dn b* \dnS+
\do \do+ \do b* \doS+
\dO \dO+ \dO b* \dOS+
\dp \dp b*
\dP \dP b*
\dPi \dPi b*
\dPt \dPt b*
\drds \drds b*
\dRp \dRp+ \dRp b*
\dRs \dRs+ \dRs b*
\ds \ds+ \ds b*
\dt \dt+ \dt b* \dtS+
\dT \dT+ \dT b* \dTS+
\du \du+ \du b* \duS+
\dv \dv+ \dv b* \dvS+
\dx \dx+ \dx b*
\dX \dX b*
\dy \dy+ \dy b*
\dconfig \dconfig+ \dconfig b*
\l \l+ \l b*
\z \z b*
\d+ pg_class \d+ information_schema.columns \d+ public.*
